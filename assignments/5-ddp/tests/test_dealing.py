import numpy as np
import pytest

from harness.checks import expect, expect_close, random, remember
from minitrain.data.batching import micro_batches


@pytest.mark.parametrize(("size", "group"), [(1, 1), (2, 1), (3, 1), (4, 1), (4, 2)])
def test_micro_batch_k_goes_to_replica_k_mod_r(size, group):
    for length, micro in [(12, 3), (13, 2), (10, 4), (1, 5)]:
        batch = random("batch").permutation(100)[:length]
        pile = np.split(batch, range(micro, length, micro))
        hands = [[] for _ in range(size // group)]
        while pile:
            for hand in hands:
                hand.append(pile.pop(0) if pile else batch[:0])
        for rank in range(size):
            got, want = micro_batches(batch, micro, rank, size, group), hands[rank // group]
            case = f"rank {rank} of {size} ({length} examples, {micro} per micro-batch, {group} rank(s) per replica)"
            likely = remember(
                "every rank needs the same number of rounds, with an empty array where it has no examples."
            )
            expect(len(got) == len(want), f"There are {len(got)} rounds for {case}, not {len(want)}.", likely)
            for number, indices in enumerate(got):
                likely = remember(
                    "micro-batches are consecutive runs of the batch, dealt in turn; none is padded or lost."
                )
                expect_close(f"Round {number} of {case}", indices, want[number], likely)
