import numpy as np
from linear_checks import check_column, check_row
from small_gpt import check_training
from splits import in_both_precisions
from vocabulary_checks import check_argmax, check_embedding, check_head, check_loss

from harness.checks import on_ranks, random, remember


@on_ranks(4)
def test_no_bias_and_any_leading_axes(comm):
    for lead in (5,), (2, 1, 3):
        for check in check_column, check_row:
            in_both_precisions(check, comm, 8, lead=lead, bias=False, gather=len(lead) == 1)


@on_ranks(4)
def test_a_rank_that_holds_none_of_the_tokens(comm):
    in_both_precisions(check_embedding, comm, 4, 20, np.array([[1, 0, 1], [4, 1, 2]]))


@on_ranks(4)
def test_a_rank_that_holds_only_padding(comm):
    rng = random("logits")
    z, targets = rng.normal(size=(2, 6, 5)), rng.integers(5, size=(2, 6))
    likely = remember("a rank whose logits are all padding has a maximum of −∞, and −∞ − −∞ is NaN.")
    in_both_precisions(check_loss, comm, 4, z, targets, likely)
    in_both_precisions(check_head, comm, 4, 5)
    check_argmax(comm, 4, z - 10, remember("the padding can fill more than the last rank's share."))


@on_ranks(3)
def test_equal_logits(comm):
    z = random("equal").integers(3, size=(4, 9, 12)).astype(float)
    check_argmax(comm, 3, z, remember("of equal logits the first wins, also when several ranks have one."))


@on_ranks(4)
def test_two_replicas_of_two_ranks_under_zero3(comm):
    check_training(comm, stage="zero3", tp_size=2)
