import numpy as np
from evaluation import evaluate

from harness.checks import expect, expect_close, on_ranks, remember
from minitrain import nn
from stages import in_float32, in_step
from training import make_data, plain_model

SIZE = 10  # Of a micro-batch.


def logits_of(x):
    return plain_model().forward(x, nn.Context(training=False))[0].astype(x.dtype)


def check_means(comm, count, dtype):
    (x, labels), tolerance = make_data(count), 1e-9 if dtype == np.float64 else 1e-4
    with in_step(comm, -(-count // SIZE) % comm.size or comm.size, "evaluate"):
        result = evaluate(logits_of, x.astype(dtype), labels, comm, SIZE)
    logits = logits_of(x)
    values = {"loss": nn.cross_entropy(logits, labels)[0], "accuracy": logits.argmax(axis=1) == labels}
    for name, each in values.items():
        pieces = np.split(each, range(SIZE, count, SIZE))
        shares = [np.concatenate(pieces[rank :: comm.size]) for rank in range(min(comm.size, len(pieces)))]
        suspects = {
            "this is a mean of the micro-batches' means.": np.mean([piece.mean() for piece in pieces]),
            "this is a mean of the ranks' means.": np.mean([share.mean() for share in shares]),
        }
        likely = "the other ranks' examples are missing, or the sum was divided by the wrong count."
        what = f"The {name} of {count} examples"
        expect_close(what, result[name], each.mean(), likely, suspects=suspects, tolerance=tolerance)
        expect(isinstance(result[name], float), f"{what} is a {type(result[name]).__name__}, not a float.")


@on_ranks(2, 3, 4)
def test_the_mean_is_over_examples(comm):
    for count in 23, 7:
        check_means(comm, count, np.float64)
    with in_float32():
        check_means(comm, 23, np.float32)


@on_ranks(3)
def test_the_ranks_share_the_work_and_take_part_in_every_round(comm):
    seen = []
    evaluate(lambda x: seen.append(len(x)) or logits_of(x), *make_data(43), comm, SIZE)
    by_rank = comm.all_gather_objects(seen)
    likely = "every rank runs the whole set, or the set is run once for each figure."
    total = sum(map(sum, by_rank))
    expect(total == 43, f"The ranks ran {total} examples in all, but there are 43.", likely)
    likely = "an idle rank skips the model, whose forward pass may be a collective, as under ZeRO-3."
    expect(
        by_rank == [[10, 10], [10, 3], [10, 0]], f"The ranks' micro-batches had the sizes {by_rank}.", likely
    )


@on_ranks(2)
def test_no_examples_give_nan(comm):
    with np.errstate(all="ignore"):
        result = evaluate(logits_of, *make_data(0), comm, SIZE)
    is_nan = all(np.isnan(result[name]) for name in ("loss", "accuracy"))
    expect(is_nan, f"Without examples the result is {result}.", remember("both figures are then NaN."))
