from harness.checks import on_ranks
from training import check_training

LIKELY = "an example is lost or counted twice, or the gradients are averaged over ranks instead of summed."


@on_ranks(1, 2, 3, 4)
def test_training_matches_one_process(comm):
    check_training(comm, "ddp", LIKELY)
    check_training(comm, "ddp", LIKELY, micro_batch_size=2)
