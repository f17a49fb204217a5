"""Learning-rate schedules: the rate after t completed updates, for a peak rate `lr`."""

import math


def step_decay(t: int, lr: float, every: int) -> float:
    """lr · 0.9^⌊t/every⌋."""
    return lr * 0.9 ** (t // every)


def piecewise(t: int, lr: float, total: int) -> float:
    """lr, then a tenth of it from half way, then a hundredth from three quarters (He et al., 2015)."""
    return lr * 0.1 ** ((t >= total / 2) + (t >= total * 3 / 4))


def cosine(t: int, lr: float, total: int) -> float:
    """Half a cosine wave from lr at t = 0 to 0 at t = total, and flat from there."""
    return _anneal(lr, 0.0, t / total)


def one_cycle(t: int, lr: float, total: int) -> float:
    """Half a cosine wave up from lr/25 to lr, then one down to lr/250000, and flat from there.

    The peak is at t = int(0.3·total) (Smith and Topin, 2019).
    """
    peak = int(0.3 * total)
    if t < peak:
        return _anneal(lr / 25, lr, t / peak)
    return _anneal(lr, lr / 250_000, (t - peak) / (total - peak))


def _anneal(start: float, end: float, progress: float) -> float:
    """end + (start − end)·(1 + cos(π·progress))/2, with progress capped at 1."""
    return end + (start - end) * (1 + math.cos(math.pi * min(progress, 1.0))) / 2
