import numpy as np
from bench import Bare, build, examples, in_step, start, yours
from gradient_checks import true_logits
from loop_checks import ROUNDS, Spy, check_dealing

from harness.checks import expect, expect_close, on_ranks


@on_ranks(1, 2, 3)
def test_every_example_counts_once(comm):
    inputs, _ = examples(13, "accuracy")
    labels = true_logits(start(), inputs).argmax(axis=1)
    labels[[1, 2, 5, 11]] = (labels[[1, 2, 5, 11]] + 1) % 5
    spy = Spy(build(comm), inputs)
    with in_step(comm, "accuracy", ROUNDS):
        share = yours("accuracy")(spy, Bare(comm), inputs, labels, 2)
    check_dealing(comm, "accuracy", spy.steps[0], range(13), 2)
    likely = (
        "a mean of the ranks' or the rounds' shares, or one rank's alone. Add up counts, and divide once."
    )
    expect_close("The accuracy, with 9 of 13 right,", share, 9 / 13, likely, tolerance=1e-6)


@on_ranks(3)
def test_it_learns_which_quadrant_pair_a_point_is_in(comm):
    widths = (2, 32, 32, 2)
    inputs, _ = examples(900, "quadrants", widths=widths, dtype=np.float32)
    labels, model = (inputs.prod(axis=1) > 0).astype(int), build(comm, widths, np.float32)
    yours("train")(model, Bare(comm), inputs[:600], labels[:600], 100, 40, 40, 0.02)
    share = yours("accuracy")(model, Bare(comm), inputs[600:], labels[600:], 100)
    expect(0.85 < share <= 1, f"After 40 steps the test accuracy is {share:.3f}; it should be above 0.85.")
