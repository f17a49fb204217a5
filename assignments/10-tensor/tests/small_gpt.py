"""Train a small GPT with the Engine, split or whole."""

from harness.checks import expect_close, random, seed
from minitrain.engine.engine import Engine
from minitrain.models import gpt
from minitrain.optim import SGD
from minitrain.parallel.vocabulary import split_cross_entropy

VOCABULARY, LAYERS, WIDTH, WINDOWS, LENGTH = 101, 2, 24, 3, 5


def make_engine(comm, precision="fp64", stage="ddp", heads=12, **options):
    model = gpt(VOCABULARY, layers=LAYERS, heads=heads, width=WIDTH, context=LENGTH, dropout=0.2)
    fixed = {"comm": comm, "seed": abs(seed()), "split_logits": True}
    return Engine(model, SGD(0.9), stage=stage, precision=precision, **fixed, **options)


def batch(*key):
    tokens = random("tokens", *key).integers(VOCABULARY, size=(WINDOWS, LENGTH + 1))
    return tokens[:, :-1], tokens[:, 1:]


def trained(engine):
    """Two steps of two micro-batches."""
    data = engine.mesh.data
    for step in range(2):
        for number in range(data.rank, 2, data.size):
            x, targets = batch(step, number)
            logits, cache = engine.forward(x)
            engine.backward(split_cross_entropy(logits, targets)[1], cache, mean_over=2 * WINDOWS)
        engine.update(lr=0.1)
    return engine


def check_training(comm, precision="fp64", **options):
    wanted = trained(make_engine(comm.split(comm.rank), precision)).weights()
    likely = "one of the earlier tasks fails too, or a layer keeps something on self instead of in its cache."
    for name, got in trained(make_engine(comm, precision, **options)).weights().items():
        tolerance = 1e-8 if precision == "fp64" else 1e-3
        expect_close(f"{name} after two steps", got, wanted[name], likely, tolerance=tolerance)
