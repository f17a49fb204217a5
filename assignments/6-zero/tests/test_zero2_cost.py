from harness.checks import on_ranks, remember
from minitrain.parallel.zero2 import Zero2
from stages import check_memory, check_traffic

LIKELY = {
    "__init__": "`gradients` is a slice of a whole buffer, which keeps all of it alive; or `parameters` is a copy.",
    "forward": remember("forward should need no buffer at all."),
    "backward": "the whole gradient is still attached to the layers, or kept in an attribute.",
}


@on_ranks(2, 3, 4)
def test_a_pass_a_round_and_one_more_and_no_whole_gradient_between_calls(comm):
    likely = remember("each round needs one reduce-scatter, not an all-reduce, and each step one all-gather.")
    check_traffic(comm, Zero2, rounds=2, passes=3, likely=likely)
    check_memory(comm, Zero2, wholes=1, shards=1, likely=LIKELY)
