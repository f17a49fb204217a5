from harness.checks import expect, on_ranks
from training import check_training

LIKELY = "`parameters` was replaced by another array, or a step's gradient is wrong or not cleared."


@on_ranks(1, 2, 3, 4)
def test_training_matches_one_process_and_has_the_bits_of_zero2(comm):
    ours, theirs = (check_training(comm, stage, LIKELY).weights_sha256() for stage in ("zero3", "zero2"))
    problem = f"The weights' hash is {ours[:12]}, but ZeRO-2's is {theirs[:12]}."
    expect(ours == theirs, problem, "the ranks' gradients are added in another order than the collective's.")


@on_ranks(3)
def test_training_with_accumulation(comm):
    check_training(comm, "zero3", LIKELY, micro_batch_size=2)
