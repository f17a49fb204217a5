from bench import build, in_both_precisions, start, whole
from memory_checks import check_is_sharded

from harness.checks import expect_close, on_ranks


@on_ranks(1, 2, 3)
def test_weights_gives_back_what_went_in(comm):
    def check(dtype):
        got = whole(build(comm, dtype=dtype), "weights", dtype=dtype)
        for index, want in enumerate(start(dtype=dtype)):
            likely = "the shards are not put together in the order in which they were cut."
            expect_close(f"{'Wb'[index % 2]} of layer {index // 2}", got[index], want, likely, tolerance=0)

    in_both_precisions(check)


@on_ranks(3)
def test_a_rank_keeps_only_its_shards(comm):
    in_both_precisions(lambda dtype: check_is_sharded(comm, dtype=dtype))
