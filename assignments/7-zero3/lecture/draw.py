"""Follow one rank's memory through a real step of ZeRO-2 and of ZeRO-3."""

import gc

import numpy as np

from minitrain import Engine, launch, nn
from minitrain.course.lectures import panels, save

KINDS = {
    "optimizer": "optimiser state",
    "gradients": "gradients",
    "parameters": "weights",
    "transient": "buffers",
}


def step(comm, stage, layers):
    """(the live MB of each kind after every change, the MB sent). A layer is a unit of 1 MB."""
    gc.collect()
    model = nn.Sequential(*(nn.Linear(500, 500, bias=False) for _ in range(layers)))
    engine, before = Engine(model, stage=stage, comm=comm), comm.bytes_sent
    comm.meter.start_recording()
    y, cache = engine.forward(np.random.default_rng(comm.rank).normal(size=(1, 500)))
    engine.backward(y, cache)
    events = comm.meter.stop_recording()
    engine.update(lr=0.01)
    live = [
        [event["args"][kind] / 1e6 for kind in KINDS] for event in events if event["name"] == "live bytes"
    ]
    return np.array(live), (comm.bytes_sent - before) / 1e6


def measure(comm):
    return [step(comm, stage, layers) for stage, layers in (("zero2", 4), ("zero3", 4), ("zero3", 12))]


zero2, zero3, deeper = launch(measure, 4)[0]
figure, axes = panels("ZeRO-2: MB on one of 4 ranks, with 4 units of 1 MB", "ZeRO-3")
for one, (live, _) in zip(axes, (zero2, zero3), strict=True):
    one.stackplot(range(len(live)), live.T, labels=KINDS.values(), step="post")
    one.set(xlabel="forward, then backward", xticks=[], ylim=(0, 10))
axes[1].legend(ncols=2, loc="upper left")
lines = [
    f"  {layers:2} units   model state {live[0, :3].sum():2.0f} MB   "
    f"buffers {live[:, 3].max():.0f} MB   sent {sent:2.0f} MB"
    for layers, (live, sent) in ((4, zero3), (12, deeper))
]
ending = "\nState and traffic grow with the model. The buffers follow only the largest unit."
save(__file__, figure, "\n".join(["Measured under ZeRO-3 on 4 ranks, per rank and step:\n", *lines, ending]))
