from dataclasses import dataclass

import numpy as np

from harness.checks import expect, remember
from minitrain.comm.mesh import make_groups


@dataclass
class Part:
    call: int | None  # Which of the rank's splits made it.


class World:
    """Notes one rank's splits, so that a mesh of 24 ranks needs no MPI."""

    def __init__(self, rank, size):
        self.rank, self.size, self.splits = rank, size, []

    def split(self, color, key=0):
        expect(isinstance(color, int | np.integer) and color >= 0, f"The color {color!r} is no whole number.")
        self.splits.append((color, key))
        return Part(len(self.splits) - 1)

    def alone(self):
        return Part(None)


def members(worlds, rank, part):
    if part.call is None:
        return [rank]
    color = worlds[rank].splits[part.call][0]
    keys = [(w.splits[part.call][1], w.rank) for w in worlds if w.splits[part.call][0] == color]
    return [member for _, member in sorted(keys)]


def test_each_group_is_a_line_of_the_grid():
    for stages, replicas, tp_size in (1, 2, 2), (2, 1, 2), (2, 2, 1), (1, 1, 3), (2, 3, 4), (4, 2, 3):
        grid = np.arange(stages * replicas * tp_size).reshape(stages, replicas, tp_size)
        worlds = [World(rank, grid.size) for rank in range(grid.size)]
        groups = [make_groups(world, tp_size, stages) for world in worlds]
        counts = {len(world.splits) for world in worlds}
        expect(
            len(counts) == 1,
            "Some ranks split more often than others.",
            remember("every rank must make every split."),
        )
        for (stage, replica, t), rank in np.ndenumerate(grid):
            lines = {
                "tensor": grid[stage, replica],
                "data": grid[stage, :, t],
                "pipeline": grid[:, replica, t],
            }
            parts = list(groups[rank] or ())
            expect([type(part) for part in parts] == [Part] * 3, "make_groups must return three groups.")
            for (name, line), part in zip(lines.items(), parts, strict=True):
                got, want = members(worlds, rank, part), line.tolist()
                problem = f"With (P, DP, T) = {grid.shape}, rank {rank}'s {name} group is {got}, not {want}."
                likely = remember(
                    "the color must name the line, by both of the coordinates that do not change along it."
                )
                expect(got == want, problem, "the key is wrong." if sorted(got) == want else likely)
