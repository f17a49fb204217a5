import numpy as np
import pytest

from harness.checks import expect, expect_close, random, remember
from minitrain import nn
from minitrain.parallel.layout import FlatLayout, padded_size

RANKS = pytest.mark.parametrize("ranks", [1, 2, 3, 4, 16])


def example(ranks):
    shapes = [(2, 3), (1,), (int(random("shape").choice([2, 8, 14])), 2), (2,)]  # 13, 25 or 37 elements.
    return FlatLayout([nn.Parameter(shape, nn.init.constant(0)) for shape in shapes], ranks)


def test_padding_is_the_least_that_divides():
    for (size, ranks), want in {(10, 4): 12, (12, 4): 12, (1, 3): 3, (7, 1): 7}.items():
        suspects = {
            "the padding was forgotten.": size,
            "it rounds down, which loses parameters.": size - size % ranks,
            "a size that divides already needs no padding.": want + ranks,
        }
        expect_close(f"padded_size({size}, {ranks})", padded_size(size, ranks), want, suspects=suspects)


@RANKS
def test_the_shards_are_equal_and_in_rank_order(ranks):
    layout = example(ranks)
    positions = np.arange(layout.size)
    for rank, want in enumerate(np.split(positions, ranks)):
        expect_close(
            f"Rank {rank}'s positions", positions[layout.shard(rank)], want, remember("use self.shard_size.")
        )


def test_views_share_the_buffers_memory():
    layout = example(4)
    flat = np.zeros(layout.size)
    views = layout.views(flat)
    shapes = [view.shape for view in views]
    expect(shapes == [p.shape for p in layout.parameters], f"The views' shapes are {shapes}.", "no reshape.")
    flat += np.arange(layout.size)
    seen = np.concatenate([view.ravel() for view in views])
    suspects = {"they are copies, so they miss what is written to the buffer later.": 0 * seen}
    expect_close("The views, end to end,", seen, flat[: len(seen)], suspects=suspects)


@RANKS
def test_overlaps_name_the_owner_of_each_position(ranks):
    layout = example(ranks)
    owners = [parameter for parameter in layout.parameters for _ in range(parameter.size)]
    for start in range(0, layout.size, layout.shard_size):
        part, want = slice(start, start + layout.shard_size), {}
        for position in range(len(owners))[part]:
            want.setdefault(layout.parameters.index(owners[position]), []).append(position)
        got = {
            layout.parameters.index(p): [*range(span.start, span.stop)] for p, span in layout.overlaps(part)
        }
        likely = remember(
            "positions count from the start of the whole buffer, and empty overlaps are left out."
        )
        expect(
            got == want, f"For {part}, the positions by parameter are {got}, but should be {want}.", likely
        )
