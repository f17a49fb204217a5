import numpy as np
from bench import Bare, build, draw_layers, examples, flat, start, whole, yours
from gradient_checks import check_gradient, true_loss
from loop_checks import check_training
from memory_checks import check_is_sharded

from harness.checks import expect, expect_close, on_ranks


@on_ranks(4)
def test_one_layer_and_layers_smaller_than_the_number_of_ranks(comm):
    for widths in ((3, 2), (2, 1, 1, 3)):
        check_gradient(comm, [[1, 0, 2, 1]], widths)


@on_ranks(4)
def test_fewer_examples_than_ranks_and_than_a_batch(comm):
    check_training(comm, count=3, batch_size=8, micro_batch_size=5, steps=2)


@on_ranks(4)
def test_one_large_layer_is_shared_by_all(comm):
    check_is_sharded(comm, (400, 300, 2))


@on_ranks(2)
def test_logits_in_the_thousands(comm):
    model, (x, labels) = build(comm), examples(6, comm.rank)
    loss = model.accumulate(5000 * x, labels, 12)
    likely = "exp overflowed, or log was taken of a probability that had rounded to 0."
    expect_close("The loss for huge logits", loss, true_loss(start(), 5000 * x, labels) / 12, likely)
    expect(np.isfinite(flat(whole(model, "gradients"))).all(), "The gradient is not finite.", likely)


@on_ranks(1, 2)
def test_the_callers_arrays_may_be_transposed_and_are_left_alone(comm):
    given = [(np.asfortranarray(weight), bias) for weight, bias in draw_layers((6, 7, 11, 5))]
    model, want = yours("ShardedMLP")(Bare(comm), iter(given)), flat(start())
    expect_close("The weights", flat(whole(model, "weights")), want, "W was read in its memory's order.")
    model.update(0.1, clip_norm=1.0)
    likely = "clipping divided by a norm of 0."
    expect_close("The weights after a step with no gradient", flat(whole(model, "weights")), want, likely)
    model.accumulate(*examples(2, comm.rank), 2 * comm.size)
    model.update(0.1)
    after = flat(array for pair in given for array in pair)
    expect_close(
        "What the caller gave, after a step,", after, want, "a shard is a view of the caller's array."
    )
