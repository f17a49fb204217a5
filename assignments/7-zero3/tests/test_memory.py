from harness.checks import on_ranks
from minitrain.parallel.zero3 import Zero3
from stages import Bench, check_memory, check_steps

LIKELY = {
    "__init__": "a whole buffer is kept, or a shard is a slice of one, which keeps all of it alive.",
    "forward": "the whole weights are still attached, or kept in an attribute or in the cache.",
    "backward": "the whole weights or the whole gradient are still attached, or kept in an attribute.",
}


@on_ranks(2, 3, 4)
def test_two_shards_are_all_that_remains_between_calls(comm):
    check_steps(Bench(comm, Zero3), busy=[comm.size])  # Saving memory counts only if the values are right.
    check_memory(comm, Zero3, wholes=0, shards=2, likely=LIKELY)
