"""Measure the model state of DDP, ZeRO-1 and ZeRO-2 on real ranks."""

import gc

import numpy as np

from minitrain import Engine, launch, nn
from minitrain.course.lectures import panels, save

STAGES = {"ddp": "DDP", "zero1": "ZeRO-1", "zero2": "ZeRO-2"}
KINDS = {"parameters": "weights", "gradients": "gradients", "optimizer": "optimiser state"}
PARAMETERS = 4 * 201 * 200


def bytes_per_parameter(comm, stage, precision):
    gc.collect()
    before = dict(comm.meter.live)
    engine = Engine(
        nn.Sequential(*(nn.Linear(200, 200) for _ in range(4))), stage=stage, precision=precision, comm=comm
    )
    y, cache = engine.forward(np.random.default_rng(comm.rank).normal(size=(2, 200)))
    engine.backward(y, cache)
    engine.update(lr=0.01)
    return [(comm.meter.live[kind] - before[kind]) / PARAMETERS for kind in KINDS]


def measure(world):
    groups = {size: world.split(world.rank // size) for size in (2, 4)}
    found = {
        size: [bytes_per_parameter(comm, stage, "fp32") for stage in STAGES] for size, comm in groups.items()
    }
    return found, [bytes_per_parameter(world, stage, "bf16") for stage in STAGES]


found, mixed = launch(measure, 4)[0]
figure, axes = panels(*(f"Bytes per parameter on each of {size} ranks, in float32" for size in found))
for one, rows in zip(axes, map(np.array, found.values()), strict=True):
    for column, name in enumerate(KINDS.values()):
        bars = one.barh(list(STAGES.values()), rows[:, column], left=rows[:, :column].sum(axis=1), label=name)
        one.bar_label(bars, fmt="%g", label_type="center", color="white")
    one.invert_yaxis()
axes[-1].legend(loc="lower right")
lines = [
    f"  {name:<8}{' + '.join(f'{part:g}' for part in row)} = {sum(row):g}"
    for name, row in zip(STAGES.values(), mixed, strict=True)
]
answer = "\n".join(
    [
        "Measured on 4 ranks in bfloat16, in bytes per parameter (weights + gradients + optimiser state):\n",
        *lines,
        "\nMixed precision saves DDP nothing. But it moves bytes into the optimiser state, which ZeRO-1 shards.",
    ]
)
save(__file__, figure, answer)
