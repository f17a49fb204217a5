from harness.checks import expect, on_ranks, random, seed
from minitrain import nn
from minitrain.engine.engine import Engine
from minitrain.models import gpt
from minitrain.optim import Adam

LIKELY = (
    "a stage adds its micro-batches' gradients in another order, or an array changes its type on the way."
)


def trained(comm, **options):
    """Two steps of six micro-batches. Returns the weights' hash."""
    model = gpt(17, layers=4, heads=2, width=8, context=4, dropout=0.1)
    engine = Engine(model, Adam(), comm=comm, exact=True, seed=abs(seed()), **options)
    data = engine.mesh.data
    for step in range(2):
        text = random("tokens", step).integers(17, size=(6, 3, 5))[data.rank :: data.size]
        engine.accumulate([(tokens[:, :-1], tokens[:, 1:]) for tokens in text], nn.token_cross_entropy)
        engine.update(lr=0.01)
    return engine.weights_sha256()


@on_ranks(4)
def test_two_replicas_of_two_pipeline_ranks(comm):
    alone = trained(comm.split(comm.rank), stage="ddp")
    for pipeline, stage in ("1f1b", "zero3"), ("gpipe", "ddp"), ("zb-h1", "ddp"), ("interleaved", "ddp"):
        together = trained(comm, pp_size=2, pipeline=pipeline, stage=stage)
        problem = (
            f"With {pipeline} and {stage}, the hash is {together[:12]}, but one process gets {alone[:12]}."
        )
        expect(together == alone, problem, LIKELY)
