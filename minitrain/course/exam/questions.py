"""Numerical questions on memory, traffic and bubbles. Each kind draws its numbers, words itself, and solves itself."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

ZERO_STAGES = ("DDP", "ZeRO-1", "ZeRO-2", "ZeRO-3")


@dataclass(frozen=True)
class Question:
    text: str
    unit: str  # Empty for a choice, whose key is a letter.
    key: float | str
    working: str  # How the key comes about.
    tolerance: float = 0.01  # As a share of the key.


def model_state(parameters: int, ranks: int, zero_stage: int, mixed: bool) -> Question:
    sizes = (2, 2, 12) if mixed else (4, 4, 8)  # Weights, gradients, optimiser state.
    divisors = [ranks if zero_stage >= first else 1 for first in (3, 2, 1)]
    precision = "bfloat16, with float32 master weights and optimiser state" if mixed else "float32"
    terms = " + ".join(f"{size}/{divisor}" for size, divisor in zip(sizes, divisors, strict=True))
    return Question(
        f"A model of {parameters:,} parameters trains with Adam under {ZERO_STAGES[zero_stage]} on {ranks} ranks, "
        f"in {precision}. How large is one rank's model state: its weights, gradients and optimiser state?",
        "GB",
        parameters * sum(size / divisor for size, divisor in zip(sizes, divisors, strict=True)) / 1e9,
        f"({terms}) bytes per parameter.",
    )


def zero3_peak(units: int, unit: int, largest: int, ranks: int) -> Question:
    parameters = units * unit + largest
    return Question(
        f"A model has {units} units of {unit:,} parameters each, and one of {largest:,}. It trains with Adam in "
        f"float32 under ZeRO-3 on {ranks} ranks, without overlap. What is the most that a rank holds during a "
        "step? Leave out the activations, and the buffers inside collectives.",
        "GB",
        (16 * parameters / ranks + 8 * largest) / 1e9,
        f"16 × {parameters:,}/{ranks} bytes of state, and the largest unit's whole weights and gradient, "
        f"8 × {largest:,}.",
    )


def zero_traffic(parameters: int, ranks: int, zero_stage: int, rounds: int, micro_batch: int) -> Question:
    passes = (2, 2, rounds + 1, 3 * rounds)[zero_stage]
    return Question(
        f"A model of {parameters:,} parameters trains in float32 under {ZERO_STAGES[zero_stage]} on {ranks} ranks. "
        f"The global batch has {rounds * ranks * micro_batch} examples, in micro-batches of {micro_batch}. How much "
        "does one rank send per step?",
        "GB",
        passes * 4 * parameters * (ranks - 1) / ranks / 1e9,
        f"{rounds} rounds make {passes} passes, each of 4 × {parameters:,} × {ranks - 1}/{ranks} bytes.",
    )


def ring_time(megabytes: float, ranks: int, latency: int, bandwidth: int) -> Question:
    hops = 2 * (ranks - 1)
    return Question(
        f"{ranks} ranks all-reduce an array of {megabytes:g} MB on a ring. Each message takes {latency} µs, and then "
        f"moves {bandwidth} GB per second. How long does the all-reduce take?",
        "µs",
        hops * (latency + 1e3 * megabytes / ranks / bandwidth),
        f"{hops} hops, each of {latency} µs and a piece of {megabytes:g}/{ranks} MB.",
    )


def tensor_traffic(blocks: int, width: int, windows: int, length: int, ranks: int) -> Question:
    return Question(
        f"A GPT of {blocks} blocks and width {width} is split over {ranks} tensor-parallel ranks, as are its "
        f"embedding and output layer. How much does one rank send for the forward and backward pass of {windows} "
        f"windows of {length} tokens, in float32? Leave out the loss.",
        "GB",
        (4 * blocks + 2) * 2 * (ranks - 1) / ranks * 4 * windows * length * width / 1e9,
        f"{4 * blocks + 2} all-reduces of {windows} × {length} × {width} numbers; each sends "
        f"2 × {ranks - 1}/{ranks} of its array.",
    )


def pipeline_time(stages: int, micro_batches: int, forward: int, backward: int) -> Question:
    return Question(
        f"A pipeline of {stages} stages, one per rank, runs {micro_batches} micro-batches under 1F1B. On each stage, "
        f"a micro-batch takes {forward} ms in forward and {backward} ms in backward. Messages take no time. How long "
        "does the step take?",
        "ms",
        (micro_batches + stages - 1) * (forward + backward),
        f"({micro_batches} + {stages} − 1) × ({forward} + {backward}) ms.",
    )


def fewest_micro_batches(stages: int, percent: int) -> Question:
    return Question(
        f"Under GPipe with {stages} equal pipeline stages, one per rank, a rank may be idle for at most {percent}% "
        "of the step. Messages take no time. What is the smallest number of micro-batches that achieves this?",
        "micro-batches",
        math.ceil((stages - 1) * (100 - percent) / percent),
        f"The smallest m for which {stages - 1}/(m + {stages - 1}) ≤ {percent}%.",
        tolerance=0,
    )


def pipeline_activations(stages: int, micro_batches: int, stage: int, megabytes: int) -> Question:
    held = min(micro_batches, stages - stage)
    return Question(
        f"A pipeline of {stages} stages, numbered from 0, runs {micro_batches} micro-batches under 1F1B. One "
        f"micro-batch leaves {megabytes} MB of activations on each stage. What is the most that stage {stage} holds?",
        "MB",
        held * megabytes,
        f"min({micro_batches}, {stages} − {stage}) = {held} micro-batches are between forward and backward.",
    )


def _millions(rng: Random, least: int, most: int) -> int:
    return rng.randint(least, most) * 10**6


# At most 32 ranks, so that a forgotten (N − 1)/N is outside the tolerance.
NUMERICAL: dict[str, Callable[[Random], Question]] = {
    "state": lambda rng: model_state(
        _millions(rng, 700, 30_000), rng.randint(3, 32), rng.randint(1, 2), rng.random() < 0.5
    ),
    "peak": lambda rng: zero3_peak(
        rng.randint(12, 40), _millions(rng, 50, 200), _millions(rng, 250, 600), rng.randint(8, 32)
    ),
    "traffic": lambda rng: zero_traffic(
        _millions(rng, 300, 9000),
        rng.randint(3, 16),
        rng.randint(1, 3),
        rng.randint(2, 8),
        rng.choice([2, 4, 8]),
    ),
    "ring": lambda rng: ring_time(
        rng.randint(10, 160) / 10, rng.randint(5, 32), rng.randint(5, 40), rng.randint(10, 50)
    ),
    "tensor": lambda rng: tensor_traffic(
        rng.randint(4, 24),
        128 * rng.randint(6, 40),
        rng.randint(2, 8),
        512 * rng.randint(1, 8),
        rng.choice([2, 4, 8]),
    ),
    "pipeline": lambda rng: pipeline_time(
        rng.randint(3, 12), rng.randint(12, 40), rng.randint(10, 30), rng.randint(31, 60)
    ),
    "bubble": lambda rng: fewest_micro_batches(rng.randint(4, 24), rng.randint(3, 25)),
    "activations": lambda rng: pipeline_activations(
        rng.randint(6, 16), rng.randint(5, 32), rng.randint(1, 4), rng.randint(110, 990)
    ),
}
