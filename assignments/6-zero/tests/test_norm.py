import math

import numpy as np

from harness.checks import expect, expect_close, on_ranks, random, remember
from minitrain.parallel.gradient_norm import largest_magnitude, sum_of_squares
from stages import in_float32


def pieces_of(rank):
    """Rank 1 has none, as when its shard is all padding. The largest magnitude is a negative value's."""
    rng = random("pieces", rank)
    return [] if rank == 1 else [rng.normal(size=5), rng.normal(size=2 + rank) - 9]


@on_ranks(2, 3, 4)
def test_every_rank_gets_the_global_values(comm):
    mine = pieces_of(comm.rank)
    everything = np.concatenate([piece for rank in range(comm.size) for piece in pieces_of(rank)])
    likely = remember("it is the maximum of |v|, over all pieces and then, with op='max', over all ranks.")
    expect_close("largest_magnitude", largest_magnitude(iter(mine), comm), -everything.min(), likely)
    want = everything @ everything
    suspects = {
        "this is the rank's own sum.": sum(piece @ piece for piece in mine),
        "this is the norm. The caller takes the root.": math.sqrt(want),
    }
    likely = remember(
        "squares add over ranks, and norms do not. `pieces` is a function: call it for each pass."
    )
    expect_close("sum_of_squares", sum_of_squares(lambda: iter(mine), comm), want, likely, suspects=suspects)


@on_ranks(3)
def test_one_ranks_overflow_is_infinite_on_all(comm):
    for bad in (math.inf, math.nan):
        mine = [np.array([1.0, bad if comm.rank == 2 else 2.0]), np.ones(2)]
        results = largest_magnitude(iter(mine), comm), sum_of_squares(mine.__iter__, comm)
        problem = f"With a {bad} on rank 2, the two functions give {results}, but both should give inf."
        expect(
            results == (math.inf, math.inf),
            problem,
            remember("max() can drop a NaN. Turn it into inf first."),
        )


@on_ranks(3)
def test_float32_pieces(comm):
    mine = [piece.astype(np.float32) for piece in pieces_of(comm.rank)]
    everything = np.concatenate([piece for rank in range(comm.size) for piece in pieces_of(rank)])
    with in_float32():
        expect_close(
            "largest_magnitude", largest_magnitude(iter(mine), comm), -everything.min(), tolerance=1e-5
        )
        expect_close(
            "sum_of_squares", sum_of_squares(mine.__iter__, comm), everything @ everything, tolerance=1e-5
        )


@on_ranks(3)
def test_the_traffic_does_not_grow_with_the_gradient(comm):
    def sent(length):
        mine, before = [random("long", comm.rank).normal(size=length)], comm.bytes_sent
        largest_magnitude(iter(mine), comm)
        sum_of_squares(mine.__iter__, comm)
        return comm.bytes_sent - before

    few, many = sent(10), sent(2000)
    problem = f"For 10 values the two functions sent {few:,} bytes, and for 2,000 they sent {many:,}."
    expect(few > 0, problem, "MPI was called directly. Use the collectives of `comm`.")
    expect(many < few + 2000, problem, "the values themselves travel. Reduce them on their own rank first.")
