"""The tours: one training, spread over the ranks in several ways."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from minitrain.errors import UsageError
from minitrain.recipes.catalogue import recipe_settings

# Many units of one size, so that no single one sets the peak. The recipe's own rate is too high for them.
_HIDDEN, _LR = (512,) * 8, 0.001
_STAGES = {"ddp": "DDP", "zero1": "ZeRO-1", "zero2": "ZeRO-2", "zero3": "ZeRO-3"}
_WINDOWS, _HEAD_WIDTH, _MOST_GPT_RANKS = 3, 32, 8


@dataclass(frozen=True)
class Stop:
    name: str  # Of its folder, and its row.
    title: str
    stage: str
    ranks: int
    flags: str = ""


@dataclass(frozen=True)
class Tour:
    model: str
    data: str
    steps: int
    flags: str
    stops: list[Stop]
    all_stops: str


def mlp_tour(ranks: int, steps: int = 30, hidden: tuple[int, ...] = _HIDDEN) -> Tour:
    recipe_settings(hidden=hidden)  # Refuse bad widths before a folder is made.
    flags = f"--data mnist-sample --hidden {','.join(map(str, hidden))} --lr {_LR} --steps {steps}"
    stops = [Stop(stage, title, stage, ranks) for stage, title in _STAGES.items()]
    return Tour("An MLP", "the MNIST sample", steps, flags, stops, "All four runs")


def gpt_tour(ranks: int, steps: int = 10) -> Tour:
    """A step has one micro-batch for each rank, so being exact costs DDP and ZeRO-3 no traffic."""
    if not 2 <= ranks <= _MOST_GPT_RANKS:
        raise UsageError(
            f"the GPT's tour takes 2 to {_MOST_GPT_RANKS} ranks; `minitrain plan` shows any number"
        )
    heads = max(math.lcm(ranks, 2), 4)
    flags = f"--recipe gpt --steps {steps} --test-samples 48"
    if ranks != 4:
        flags += f" --layers {max(ranks, 4)} --heads {heads} --width {heads * _HEAD_WIDTH}"
        flags += f" --batch-size {ranks * _WINDOWS}"
    flags += f" --exact --micro-batch-size {_WINDOWS} --slices {heads}"
    stops = [
        Stop("ddp", "DDP", "ddp", ranks),
        Stop("zero3", "ZeRO-3", "zero3", ranks),
        Stop("tp", "Tensor", "ddp", ranks, f"--tp-size {ranks}"),
        Stop("pp", "Pipeline", "ddp", ranks, f"--pp-size {ranks}"),
        Stop("all", "All three", "zero3", 8, "--tp-size 2 --pp-size 2"),
    ]
    return Tour("A GPT", "the bundled text", steps, flags, stops, "All five runs")


def llama_tour(ranks: int, steps: int = 10) -> Tour:
    """A mixture of experts on long windows, and at the end all five kinds of parallelism at once."""
    if ranks not in (2, 4, 8):
        raise UsageError("the Llama's tour takes 2, 4 or 8 ranks; `minitrain plan` shows any number")
    flags = (
        f"--recipe llama --layers 2 --width 64 --heads 4 --kv-heads 2 --context 256 --experts {max(ranks, 4)}"
    )
    flags += f" --batch-size {ranks} --steps {steps} --test-samples 8"
    flags += f" --exact --micro-batch-size 1 --slices 2 --context-blocks {ranks}"
    stops = [
        Stop("ddp", "DDP", "ddp", ranks),
        Stop("cp", "Context", "ddp", ranks, f"--cp-size {ranks}"),
        Stop("ep", "Experts", "ddp", ranks, f"--ep-size {ranks}"),
        Stop("all", "All five", "zero3", 16, "--tp-size 2 --pp-size 2 --cp-size 2 --ep-size 2"),
    ]
    return Tour("A Llama with experts", "the bundled text", steps, flags, stops, "All four runs")


TOURS: dict[str, Callable[..., Tour]] = {"mlp": mlp_tour, "gpt": gpt_tour, "llama": llama_tour}
