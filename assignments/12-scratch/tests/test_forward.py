from bench import IDLE, build, examples, in_both_precisions, in_step, start, tolerance
from gradient_checks import true_logits

from harness.checks import expect, expect_close, on_ranks, remember


def check_logits(comm, counts, dtype):
    model, (x, _) = build(comm, dtype=dtype), examples(counts[comm.rank], comm.rank, dtype=dtype)
    given = x.copy()
    with in_step(comm, "logits", *([IDLE] if 0 in counts else [])):
        logits = model.logits(given)
    want = true_logits(start(dtype=dtype), x)
    suspects = {"the last layer has a ReLU after it.": want.clip(0)}
    likely = remember("each layer is xW + b, with a ReLU between each two.")
    expect_close("The logits", logits, want, likely, suspects=suspects, tolerance=tolerance(dtype))
    expect(logits.dtype == dtype, f"The logits are {logits.dtype}, but the layers are {x.dtype}.")
    expect_close("x afterwards", given, x, "it was changed in place.")


@on_ranks(1, 2, 3)
def test_each_rank_gets_the_logits_of_its_own_examples(comm):
    in_both_precisions(lambda dtype: check_logits(comm, [9, 4, 6], dtype))


@on_ranks(3)
def test_a_rank_without_examples(comm):
    in_both_precisions(lambda dtype: check_logits(comm, [2, 0, 1], dtype))
