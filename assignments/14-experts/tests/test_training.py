from harness.checks import expect, on_ranks, random, seed
from minitrain import nn
from minitrain.engine.engine import Engine
from minitrain.models.llama import llama
from minitrain.optim import Adam


def trained(comm):
    """Two steps of four micro-batches. Returns the weights' hash and the last loss."""
    model = llama(17, layers=1, heads=2, width=8, experts=8, active_experts=3)
    engine = Engine(model, Adam(), comm=comm, stage="ddp", exact=True, seed=abs(seed()), ep_size=comm.size)
    for step in range(2):
        text = random("tokens", step).integers(17, size=(4, 2, 7))[comm.rank :: comm.size]
        loss = engine.accumulate([(each[:, :-1], each[:, 1:]) for each in text], nn.token_cross_entropy)[
            "loss"
        ]
        engine.update(lr=0.01)
    return engine.weights_sha256(), loss


@on_ranks(2, 4)
def test_the_bits_of_one_process(comm):
    (alone, _), (together, loss) = trained(comm.split(comm.rank)), trained(comm)
    expect(0 < loss < 10, f"The loss is {loss}.")
    likely = "the sources' rows are put together, or their gradients are added in another order."
    expect(together == alone, f"The hash is {together[:12]}, but one process gets {alone[:12]}.", likely)
