from harness.checks import on_ranks
from training import check_training

LIKELY = "`parameters` was replaced by another array, the padding is in the way, or the norm is not global."


@on_ranks(1, 2, 3, 4)
def test_both_stages_match_one_process(comm):
    for stage in ("zero1", "zero2"):
        check_training(comm, stage, LIKELY, clip_norm=0.1, micro_batch_size=3)
