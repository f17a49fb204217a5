import numpy as np
from small_gpt import LAYERS, LENGTH, WIDTH, WINDOWS, batch, check_training, make_engine
from splits import expect_sent, measured
from vocabulary_checks import expect_few_numbers

from harness.checks import on_ranks
from minitrain.parallel.vocabulary import split_cross_entropy
from stages import in_float32


@on_ranks(2, 3)
def test_a_split_gpt_trains_as_a_whole_one(comm):
    check_training(comm, tp_size=comm.size)
    with in_float32():
        check_training(comm, "fp32", tp_size=comm.size)


@on_ranks(2, 3)
def test_each_pass_has_two_all_reduces_a_block_and_one_more(comm):
    engine = make_engine(comm, "fp32", tp_size=comm.size, slices=4 if comm.size == 2 else 3)
    group, (x, targets) = engine.mesh.tensor, batch()
    stream, passes = np.empty((WINDOWS, LENGTH, WIDTH), np.float32), 2 * (2 * LAYERS + 1)
    (logits, cache), *cost = measured(group, engine.forward, x)
    expect_sent(group, "The GPT's forward pass", *cost, passes, stream)
    (_, dlogits), *cost = measured(group, split_cross_entropy, logits, targets)
    expect_few_numbers(group, "The loss", *cost, targets.size)
    _, *cost = measured(group, engine.backward, dlogits, cache)
    expect_sent(group, "The GPT's backward pass", *cost, passes, stream)
