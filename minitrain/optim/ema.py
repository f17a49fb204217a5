"""An exponential moving average of the weights."""

from minitrain.nn.arrays import Array


def update_average(average: Array, weights: Array, decay: float) -> None:
    """average ← decay·average + (1 − decay)·weights, in place."""
    average += (1 - decay) * (weights - average)
