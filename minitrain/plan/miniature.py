"""The sizes of a model's arrays, from a model small enough to run.

In the miniature each length is a prime of its own. Every array's size is a product of lengths, so putting the
true lengths back for the primes gives its true size.
"""

import math
from itertools import count

from minitrain.nn.arrays import Array


class Miniature:
    """For a model with so many `slices`, on `tp_size` ranks. The miniature has one slice a rank."""

    def __init__(self, slices: int, tp_size: int) -> None:
        self.slices, self._tp_size = slices, tp_size
        # Those below 5 are left to the layers' own factors, as in 3C and 4C.
        self._primes = (
            n for n in count(5) if tp_size % n and all(n % d for d in range(2, math.isqrt(n) + 1))
        )
        self._by_length: dict[int, int] = {}

    def length(self, true: int) -> int:
        if true not in self._by_length:
            self._by_length[true] = next(self._primes)
        return self._by_length[true]

    def divisible_length(self, true: int) -> int:
        """One that tensor parallelism can split just if it can split the true one."""
        if true % self.slices:
            return self.length(true)
        return self._tp_size * self.length(true // self._tp_size)

    def true_size(self, array: Array) -> float:
        rest, size = array.size, 1
        for true, prime in self._by_length.items():
            while rest % prime == 0:
                rest, size = rest // prime, size * true
        return rest * size
