"""Train with overlap and without, on real ranks."""

import numpy as np

from harness.checks import expect, expect_close, random
from minitrain import nn
from minitrain.engine.engine import Engine
from minitrain.optim import SGD


def run(comm, make_model, draw, **options):
    """Two steps of two rounds; in the second round only rank 0 has examples."""
    engine = Engine(make_model(), SGD(0.9), comm=comm, bucket_size=0, **options)
    comm.traffic.clear()
    comm.meter.start_recording()
    for step in range(2):
        for number in range(2):
            x = draw(random("x", step, number, comm.rank)) if comm.rank == 0 or not number else None
            y, cache = engine.forward(x)
            engine.backward(None if y is None else np.cos(y), cache, last=bool(number and step))
        engine.update(0.01)
    behind = [e for e in comm.meter.stop_recording() if e.get("cat") == "collective" and e["tid"]]
    return {name: traffic.bytes_sent for name, traffic in comm.traffic.items()}, behind, engine.weights()


def check_same(comm, make_model, draw, **options):
    what = ", ".join(f"{name}={value}" for name, value in options.items())
    (sent, _, want), (sent_now, behind, got) = (
        run(comm, make_model, draw, overlap=overlap, **options) for overlap in (False, True)
    )
    expect(behind, f"With {what}, no collective ran on a second thread.")
    likely = "a buffer was used while its collective was in flight, or a prefetch outlived the update."
    for name in want:
        expect_close(f"With {what}, {name}", got[name], want[name], likely, tolerance=0)
    likely = "a unit is gathered twice, or a prefetch is never used, or an array is sent in another type."
    expect(
        sent_now == sent, f"With {what}, the bytes sent are {sent_now}, but {sent} without overlap.", likely
    )


def mlp():
    return nn.Sequential(
        nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 7), nn.Linear(7, 7), nn.ReLU(), nn.Linear(7, 3)
    )
