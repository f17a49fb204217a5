import numpy as np
from linear_checks import check_column, check_row
from small_gpt import check_training, make_engine, trained
from splits import expect_sent, measured, share
from vocabulary_checks import check_head, check_loss

from harness.checks import expect, expect_close, on_ranks, random, remember
from minitrain.parallel.tree_sum import subtrees_by_rank, tree_sum


def tree(terms):
    middle = len(terms) // 2
    return tree(terms[:middle]) + tree(terms[middle:]) if middle else terms[0]


@on_ranks(1, 2, 3, 4)
def test_the_sum_has_the_bits_of_the_tree(comm):
    for each in 1, 2, 3, 4:
        for dtype in np.float64, np.float32:
            terms = random("terms").normal(size=(comm.size * each, 13, 31)).astype(dtype)
            got, sent, calls = measured(comm, tree_sum, list(share(terms, comm, 0)), comm)
            by_rank = np.split(terms, comm.size)
            suspects = {
                "the terms were added from left to right.": sum(sum(own) for own in by_rank),
                "an all-reduce adds the ranks in an order of its own.": sum(tree(own) for own in by_rank),
                "each rank's slices were taken for one subtree.": tree([tree(own) for own in by_rank]),
            }
            what = f"To the bit, the {got.dtype} sum of {len(terms)} terms"
            expect_close(
                what, got, tree(terms), "the order is not the tree's.", suspects=suspects, tolerance=0
            )
            if each == 1 or comm.size != 3:
                expect_sent(comm, "tree_sum", sent, calls, 2, terms[0])
            else:
                most = (max(map(len, subtrees_by_rank(len(terms), 3))) + 1) * (terms[0].nbytes + 24) * 2 / 3
                problem = f"tree_sum sent {sent:,} bytes for {len(terms)} terms, but may send {most:,.0f}."
                expect(
                    sent <= most,
                    problem,
                    remember("a rank needs only a third of each of the others' subtrees."),
                )


@on_ranks(2, 4)
def test_each_layer_has_the_bits_of_one_rank(comm):
    rng = random("logits")
    z, targets = rng.normal(size=(3, 8, 101)), rng.integers(101, size=(3, 8))
    likely = remember("give tree_sum one term for each slice, not one for the rank")

    def results(group):
        yield "a column-parallel layer's dx", check_column(group, 4, dtype=np.float32), "."
        dx = check_column(group, 4, parts=3, dtype=np.float32)
        yield "the dx of a column-parallel layer of three parts", dx, ", and cut the slices by parts."
        yield "a row-parallel layer's y", check_row(group, 4, dtype=np.float32), ", and add the bias last."
        yield "the head's dx", check_head(group, 4, 101, dtype=np.float32), "."
        _, dz = check_loss(group, 4, z, targets, "see task loss.", dtype=np.float32)
        yield "the loss's gradient", dz if group is comm else share(dz, comm), ", also for Σ exp."

    for (what, got, more), (_, want, _) in zip(results(comm), results(comm.split(comm.rank)), strict=True):
        expect_close(
            f"To the bit, against one rank with 4 slices, {what}", got, want, likely + more, tolerance=0
        )


@on_ranks(2, 4)
def test_a_gpt_has_the_bits_of_one_rank(comm):
    check_training(comm, tp_size=comm.size, slices=4)
    together, alone = (
        trained(make_engine(group, "fp32", tp_size=group.size, slices=4, exact=True)).weights_sha256()
        for group in (comm, comm.split(comm.rank))
    )
    likely = remember(
        "one wide product has other bits than its slices have. That holds for y, dW and dx of every layer."
    )
    expect(
        together == alone, f"The weights' hash is {together[:12]}, but one rank gets {alone[:12]}.", likely
    )
