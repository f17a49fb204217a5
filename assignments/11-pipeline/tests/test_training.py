from harness.checks import expect, on_ranks, random, seed
from minitrain import nn
from minitrain.engine.engine import Engine
from minitrain.models import gpt
from minitrain.optim import Adam

LIKELY = (
    "a stage adds its micro-batches' gradients in another order, or an array changes its type on the way."
)


def trained(comm, **options):
    """Two steps of five micro-batches. Returns the weights' hash."""
    model = gpt(17, layers=3, heads=2, width=8, context=4, dropout=0.1)
    engine = Engine(model, Adam(), comm=comm, exact=True, seed=abs(seed()), **options)
    data = engine.mesh.data
    for step in range(2):
        for number in range(data.rank, 5 + -5 % data.size, data.size):
            tokens = random("tokens", step, number).integers(17, size=(3, 5))
            logits, cache = engine.forward(tokens[:, :-1] if number < 5 else None)
            dlogits = None if logits is None else nn.token_cross_entropy(logits, tokens[:, 1:])[1]
            engine.backward(dlogits, cache, mean_over=15)
        engine.update(lr=0.01)
    return engine.weights_sha256()


def check(comm, stages, **options):
    alone = trained(comm.split(comm.rank), **options)
    for pipeline in "1f1b", "gpipe":
        together = trained(comm, pp_size=stages, pipeline=pipeline, **options)
        problem = (
            f"With {pipeline} and {options}, the hash is {together[:12]}, but one process gets {alone[:12]}."
        )
        expect(together == alone, problem, LIKELY)


@on_ranks(3)
def test_three_stages(comm):
    for precision in "fp32", "fp16":
        check(comm, 3, stage="ddp", precision=precision)


@on_ranks(4)
def test_two_replicas_of_two_stages_under_zero3(comm):
    check(comm, 2, stage="zero3")
