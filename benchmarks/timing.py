"""What every timed program shares: the workloads, the clock and the result line."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

RANKS = 2
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# name: (recipe, image shape, global batch, hidden widths, steps per turn)
WORKLOADS: dict[str, tuple[str, tuple[int, int, int], int, tuple[int, ...] | None, int]] = {
    "mlp": ("mlp", (28, 28, 1), 60, (256,), 40),
    "wide-mlp": ("mlp", (28, 28, 1), 256, (2048,) * 4, 2),
    "xla-convnet": ("xla-convnet", (28, 28, 1), 256, None, 4),
    "flax-cnn": ("flax-cnn", (28, 28, 1), 128, None, 3),
    "mlx-resnet": ("mlx-resnet", (32, 32, 3), 128, None, 2),
    "haiku-resnet": ("haiku-resnet", (32, 32, 3), 128, None, 2),
}
# name: (layers, heads, width, context, steps per turn)
GPTS = {"gpt": (4, 4, 128, 64, 3), "large-gpt": (6, 6, 384, 256, 1), "llama": (4, 4, 128, 64, 6)}
KV_HEADS, FFN_WIDTH = 2, 344  # Of "llama".
VOCABULARY, GPT_BATCH, PIPELINE_MICRO_BATCHES = 65, 12, 4


def median_seconds(step: Callable[[], object], count: int) -> float:
    """After a warm-up of a fifth as many steps, and at least two."""
    for _ in range(max(2, count // 5)):
        step()
    times = []
    for _ in range(count):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def emit(**result: Any) -> None:
    print("RESULT", json.dumps(result), file=sys.__stdout__, flush=True)


def results(stdout: str) -> list[dict[str, Any]]:
    return [json.loads(line.partition(" ")[2]) for line in stdout.splitlines() if line.startswith("RESULT ")]
