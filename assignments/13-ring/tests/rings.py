"""Run a Ring on a rank's own tokens, with a group that can only `shift`."""

import weakref

import numpy as np
from plain import small_tiles

from harness.checks import expect, remember
from minitrain.parallel.context import Ring


class Group:
    def __init__(self, comm):
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.arrived, self.most_held = [], 0

    def shift(self, x):
        alive = [array for reference in self.arrived if (array := reference()) is not None]
        self.most_held = max(self.most_held, sum(array.nbytes for array in alive))
        result = self.comm.shift(x)
        self.arrived.append(weakref.ref(result))
        return result

    def __getattr__(self, name):
        expect(False, f"The ring used group.{name}.", remember("`shift` is the only call that it may make."))


def check_ring(comm, blocks, case, direction, likely):
    """Returns the group, which knows how many bytes of visitors were held at once."""
    group = Group(comm)
    ring = Ring(group, blocks, len(case.places))
    places = ring.places[ring.own].reshape(-1)
    names = ("q", "k", "v") if direction == "forward" else ("dy", "q", "k", "v", "y", "log_sum_exp")
    given = [getattr(case, name).take(places, axis=2) for name in names]
    with small_tiles(), np.errstate(all="ignore"):
        results = getattr(ring, direction)(*given, case.masks)
    for name, array in zip(names, given, strict=True):
        expect(
            np.array_equal(array, getattr(case, name)[:, :, places]),
            f"The input {name} was changed in place.",
        )
    wanted = ("y", "log_sum_exp") if direction == "forward" else ("dq", "dk", "dv")
    is_whole = isinstance(results, tuple | list) and len(results) == len(wanted)
    expect(is_whole, f"{direction} must return ({', '.join(wanted)}).")
    late = np.roll(ring.places, -1, axis=0)[ring.own].reshape(-1)
    for name, got in zip(wanted, results, strict=True):
        suspects, why = None, likely
        if name in ("dk", "dv"):
            suspects = {
                "these belong to the next block: they are one hop from home.": getattr(case, name)[:, :, late]
            }
            why = remember(
                "dQ is right. A block's dK and dV must travel with it, and collect a share at every stop."
            )
        case.compare(name, got, why, places, suspects)
    return group
