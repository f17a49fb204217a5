"""The sizes of a model's arrays, from a model small enough to run.

In the miniature each length is a prime of its own. Every array's size is a product of lengths, so putting the
true lengths back for the primes gives its true size.
"""

import math
from itertools import count

from minitrain.nn.arrays import Array


class Miniature:
    """For a model with so many `slices`, on `tp_size` ranks. The miniature has one slice per rank."""

    def __init__(self, slices: int, tp_size: int) -> None:
        self.slices, self._tp_size = slices, tp_size
        self._taken = 2 * 3 * tp_size  # The layers have factors of their own, as in 3C and 4C.
        self._by_length: dict[tuple[int, int], int] = {}

    def keep(self, *factors: int) -> None:
        """These stay as they are in the miniature. Say so before asking for any length."""
        self._taken *= math.prod(filter(None, factors))

    def length(self, true: int, above: int = 0) -> int:
        if (true, above) not in self._by_length:
            primes = (n for n in count(max(above + 1, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))
            self._by_length[true, above] = next(prime for prime in primes if self._taken % prime)
            self._taken *= self._by_length[true, above]
        return self._by_length[true, above]

    def divisible_length(self, true: int) -> int:
        """One that tensor parallelism can split just if it can split the true one."""
        if true % self.slices:
            return self.length(true)
        return self._tp_size * self.length(true // self._tp_size)

    def true_size(self, array: Array) -> float:
        rest, size = array.size, 1
        for (true, _), prime in self._by_length.items():
            while rest % prime == 0:
                rest, size = rest // prime, size * true
        return rest * size
