from harness.checks import expect, on_ranks, random, seed
from minitrain import nn
from minitrain.engine.engine import Engine
from minitrain.models.llama import llama
from minitrain.optim import Adam


def trained(comm):
    """(the weights' hash after two steps, the last loss)."""
    model = llama(17, layers=1, heads=4, kv_heads=2, width=16, dropout=0.1)
    options = {"stage": "ddp", "exact": True, "seed": abs(seed()), "cp_size": comm.size, "context_blocks": 4}
    engine = Engine(model, Adam(), comm=comm, **options)
    for step in range(2):
        tokens = random("tokens", step).integers(17, size=(3, 25))
        loss = engine.accumulate([(tokens[:, :-1], tokens[:, 1:])], nn.token_cross_entropy)["loss"]
        engine.update(lr=0.01)
    return engine.weights_sha256(), loss


@on_ranks(2, 4)
def test_the_bits_of_one_process(comm):
    (alone, _), (together, loss) = trained(comm.split(comm.rank)), trained(comm)
    expect(0 < loss < 10, f"The loss is {loss}.")
    likely = "a rank treats its blocks as one, or takes them in an order that depends on the number of ranks."
    expect(together == alone, f"The hash is {together[:12]}, but one process gets {alone[:12]}.", likely)
