import numpy as np
from splits import in_both_precisions, share
from vocabulary_checks import check_argmax, check_loss, split_logits

from harness.checks import expect, on_ranks, random, remember


def case(vocabulary):
    rng = random("logits", vocabulary)
    return rng.normal(size=(3, 8, vocabulary)), rng.integers(vocabulary, size=(3, 8))


@on_ranks(2, 3)
def test_masked(comm):
    z, _ = case(11)
    logits, want = (
        split_logits(comm, 6, z),
        share(np.pad(z, [(0, 0), (0, 0), (0, 1)], constant_values=-np.inf), comm),
    )
    got = logits.masked()
    likely = remember("the padding is at the end of the whole vocabulary, not of each rank's share.")
    expect(np.array_equal(got, want), "Of 11 tokens padded to 12, exactly the last should be −∞.", likely)
    expect(not np.shares_memory(got, logits.share), "masked must return a copy.")


@on_ranks(2, 3, 1)
def test_the_losses_and_their_gradient(comm):
    likely = remember(
        "all ranks must shift by the same number, and Σ exp and the target's logit come from all of them."
    )
    in_both_precisions(check_loss, comm, comm.size, *case(120), likely)
    in_both_precisions(check_loss, comm, 2 * comm.size, *case(101), likely)


@on_ranks(2)
def test_large_logits(comm):
    z, targets = case(120)
    likely = "exp overflowed or vanished. Shift each position by its largest logit on any rank."
    in_both_precisions(check_loss, comm, 2, 1000 * z, targets, likely)


@on_ranks(2)
def test_logits_far_below_the_paddings_zeros(comm):
    z, targets = case(101)
    likely = "the maximum was taken over the padding too, whose logits are 0, so every exp vanished."
    in_both_precisions(check_loss, comm, 2, z - 2000, targets, likely)


@on_ranks(2, 3)
def test_argmax(comm):
    likely = remember(
        "the ranks must find out which of them has the largest logit, and all return its token."
    )
    check_argmax(comm, comm.size, case(120)[0], likely)
    check_argmax(comm, comm.size, case(101)[0] - 10, likely)
