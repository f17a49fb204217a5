from design import my_schedule
from judge import checked

from harness.checks import expect, on_ranks, random, seed
from minitrain import nn
from minitrain.engine.engine import Engine
from minitrain.models import gpt
from minitrain.optim import Adam
from minitrain.parallel.schedules import stage_ranks


def trained(comm, layers, **options):
    model = gpt(17, layers=layers, heads=2, width=8, context=4, dropout=0.1)
    engine = Engine(model, Adam(), comm=comm, stage="ddp", exact=True, seed=abs(seed()), **options)
    for step in range(2):
        text = random("tokens", step).integers(17, size=(4, 2, 5))
        engine.accumulate([(tokens[:, :-1], tokens[:, 1:]) for tokens in text], nn.token_cross_entropy)
        engine.update(lr=0.01)
    return engine.weights_sha256()


@on_ranks(2)
def test_a_gpt_gets_the_bits_of_one_process(comm):
    layers = len(stage_ranks(checked(2, [4, 8])[0]))
    alone, together = (
        trained(comm.split(comm.rank), layers),
        trained(comm, layers, pp_size=2, pipeline=my_schedule),
    )
    expect(together == alone, f"The hash is {together[:12]}, but one process gets {alone[:12]}.")
