"""One step of a model of three units, without the Trainer."""

import numpy as np

from harness.checks import expect, expect_close, random, remember
from minitrain import nn
from minitrain.engine.grouping import make_units
from minitrain.parallel.sharded_model import ShardedModel
from stages import in_step
from training import plain_model


def check_step(comm, busy):
    """In round i the first busy[i] ranks have a micro-batch. Returns the model."""
    layers, plain, context = plain_model(), plain_model(), nn.Context()
    options = {"dtype": np.dtype(np.float64), "bucket_size": 0, "recompute": False, "meter": comm.meter}
    model = ShardedModel(make_units(layers, ranks=comm.size, **options), "ddp", comm)
    for name, parameter in layers.named_parameters().items():
        parameter.data[...] = plain.named_parameters()[name].data
    model.zero_gradients()
    for number, ranks in enumerate(busy):
        rng = random("round", number)
        batches = [(rng.normal(size=(2, 6)), rng.normal(size=(2, 5))) for _ in range(ranks)]
        for x, dy in batches:
            plain.backward(dy, plain.forward(x, context)[1])
        x, dy = batches[comm.rank] if comm.rank < ranks else (None, None)
        _, caches = model.forward(x, context)
        with in_step(comm, ranks, "ShardedModel.backward"):
            model.backward(dy, caches, last=number == len(busy) - 1)
        expect(
            not caches,
            "backward left `caches` full.",
            remember("pop each one, so that its activations are freed."),
        )
    likely = remember(
        "before_update must run on every unit, in the last round only: twice counts early rounds N times."
    )
    for name, parameter in layers.named_parameters().items():
        expect_close(f"{name}.grad", parameter.grad, plain.named_parameters()[name].grad, likely)
    return model
