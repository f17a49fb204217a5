"""What a reference is given, and what either side hands back. Both are files in one folder.

Tensors cross in minitrain's names and layouts: images NHWC, kernels HWIO, dense weights (in, out).
"""

import json
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]

REPLICAS = 2
PROBLEM, INPUTS, THEIRS, OURS = "problem.json", "inputs.npz", "theirs.npz", "ours.npz"
REFUSAL = "refusal.txt"
# Shorter than the recipes' own periods, of 100 and 2,000 steps, so that a short run meets them.
LR_DECAY_EVERY, SCALE_GROWTH_EVERY = 20, 4
# So far beyond float16's range that the first steps must overflow.
FIRST_LOSS_SCALE = 2.0**20
# A GPT smaller than the recipe's, and a shorter warm-up.
LAYERS, HEADS, WIDTH, CONTEXT, WARMUP_STEPS = 2, 4, 32, 16, 5
KV_HEADS, FFN_WIDTH = 2, 48  # The Llama has these besides.


def watched_steps(steps: int) -> set[int]:
    """Those whose tensors are kept. Behind a last layer of zeros, gradients first flow in step 2."""
    return {1, min(2, steps), steps}


def is_statistic(name: str) -> bool:
    return name.endswith((".running_mean", ".running_var"))


def is_embedding(name: str) -> bool:
    """A table has one row per token in every framework, so it is never transposed."""
    return name in ("tokens.weight", "positions.weight")


def save(path: Path, arrays: Tensors) -> None:
    named: dict[str, Any] = arrays
    np.savez(path, **named)


def load(path: Path) -> Tensors:
    with np.load(path) as arrays:
        return dict(arrays)


def named_under(prefix: str, arrays: Tensors) -> Tensors:
    return {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}


class Problem:
    """The starting weights, and every step's batch: `x` (steps, B, H, W, C) and `labels` (steps, B).

    For text both are tokens, (steps, B, L).
    """

    def __init__(self) -> None:
        about, inputs = json.loads(Path(PROBLEM).read_text()), load(Path(INPUTS))
        self.framework: str = about["framework"]
        self.recipe: str = about["recipe"]
        self.precision: str = about["precision"]
        self.schedule_steps: int = about["schedule_steps"]
        self.weights = named_under("weights/", inputs)
        self.x, self.labels = inputs["x"], inputs["labels"]
        self.test_x = inputs["test_x"]
        self.vocabulary = len(self.weights.get("tokens.weight", ()))

    def batches(self) -> list[tuple[Array, Array]]:
        """Each step's inputs and labels, cut into one half per replica along a new first axis."""
        return [
            (x.reshape(REPLICAS, -1, *x.shape[1:]), labels.reshape(REPLICAS, -1, *labels.shape[1:]))
            for x, labels in zip(self.x, self.labels, strict=True)
        ]


class Notes:
    """What a run showed: a series such as "loss" for each number, and tensors as "STEP/KIND/NAME"."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._series: dict[str, list[float]] = {"loss": []}
        self._tensors: Tensors = {}
        self._start = time.perf_counter()

    def step(self, look: Callable[[], tuple[Tensors, Tensors]], logits: Any, **numbers: Any) -> None:
        """Call it after each update. `look` returns that step's gradients, and the weights and statistics."""
        for name, number in numbers.items():
            self._series.setdefault(name, []).append(float(number))
        step, logits = len(self._series["loss"]), np.array(logits)
        logits = logits.reshape(-1, logits.shape[-1])  # One row per example, or per token.
        self._series.setdefault("predictions", []).append(logits.argmax(axis=-1))
        self._tensors["seconds"] = np.array(time.perf_counter() - self._start)
        if step in watched_steps(self._steps):
            gradients, state = look()
            self._tensors[f"{step}/logits/train"] = logits
            self._keep(f"{step}/gradients", gradients)
            self._keep(f"{step}/statistics", {k: v for k, v in state.items() if is_statistic(k)})
            self._keep(f"{step}/weights", {k: v for k, v in state.items() if not is_statistic(k)})

    def finish(self, path: Path, test_logits: Any, optimizer: dict[str, Tensors], packages: str) -> None:
        """`optimizer` is its state by minitrain's names for it. `packages` are those to note the version of."""
        self._keep(f"{self._steps}/evaluation", {"test": test_logits})
        for name, tensors in optimizer.items():
            self._keep(f"optimizer/{name}", tensors)
        versions = json.dumps({package: version(package) for package in packages.split()})
        series = {name: np.array(values) for name, values in self._series.items()}
        save(path, series | self._tensors | {"versions": np.array(versions)})

    def _keep(self, prefix: str, tensors: Tensors) -> None:
        self._tensors |= {f"{prefix}/{name}": np.array(value, order="C") for name, value in tensors.items()}
