"""Random numbers that depend on a key alone, never on what was drawn before or on which rank asks."""

import hashlib

import numpy as np
from numpy.typing import NDArray

STRIDE = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio: the step between two inputs of `mix`.


def _digest(key: tuple[int | str, ...]) -> int:
    text = "\0".join(str(part) for part in key)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def generator(*key: int | str) -> np.random.Generator:
    """A fresh stream for a key such as (seed, parameter name)."""
    return np.random.default_rng(_digest(key))


def mix(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser (Steele, Lea and Flood, 2014): each input bit flips half of the output bits."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def uniform_per_example(indices: NDArray[np.int64], count: int, *key: int | str) -> NDArray[np.float64]:
    """Numbers in [0, 1) of shape (len(indices), count); row i depends on the key and indices[i] alone.

    So an example gets the same crop and the same dropout mask in any micro-batch on any rank.
    """
    return uniform_at(indices, np.arange(count), *key)


def uniform_at(
    indices: NDArray[np.int64], entries: NDArray[np.int64], *key: int | str
) -> NDArray[np.float64]:
    """Just these `entries` of each row of `uniform_per_example`, with the shape (len(indices), *entries.shape)."""
    rows = mix(np.uint64(_digest(key)) + indices.astype(np.uint64) * STRIDE)
    bits = mix(np.add.outer(rows, (entries + 1).astype(np.uint64) * STRIDE))
    return (bits >> np.uint64(11)).astype(np.float64) * 2.0**-53
