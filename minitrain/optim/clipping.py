"""Clipping by the global norm."""


def clip_factor(norm: float, max_norm: float) -> float:
    """What to multiply every gradient by so that their joint norm is at most `max_norm`."""
    return max_norm / norm if norm > max_norm else 1.0
