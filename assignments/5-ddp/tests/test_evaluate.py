import numpy as np

from harness.checks import expect, expect_close, on_ranks, remember
from minitrain import nn
from stages import in_float32
from training import make_data, make_trainer, plain_model


@on_ranks(2, 3, 4)
def test_the_mean_is_over_examples(comm):
    """The trainer evaluates in chunks of 100, so 230 examples are shared unevenly and leave some rank idle."""
    trainer = make_trainer(comm, "ddp", test=make_data(230))
    for data, count in ((None, 230), (make_data(7), 7)):
        x, labels = make_data(count)
        logits, _ = plain_model().forward(x, nn.Context(training=False))
        result = trainer.evaluate(data)
        values = {"loss": nn.cross_entropy(logits, labels)[0], "accuracy": logits.argmax(axis=1) == labels}
        for name, each in values.items():
            chunks = np.split(each, range(100, count, 100))
            shares = [
                np.concatenate(chunks[rank :: comm.size]) for rank in range(min(comm.size, len(chunks)))
            ]
            suspects = {
                "this is a mean of the chunks' means.": np.mean([chunk.mean() for chunk in chunks]),
                "this is a mean of the ranks' means.": np.mean([share.mean() for share in shares]),
            }
            likely = "the other ranks' examples are missing, or the sum was divided by the wrong count."
            expect_close(
                f"The {name} of {count} examples", result[name], each.mean(), likely, suspects=suspects
            )


@on_ranks(3)
def test_the_ranks_share_the_work(comm):
    seen = []

    def counting(examples):
        seen.append(len(examples))
        return tuple(map(np.array, zip(*examples, strict=True)))

    trainer = make_trainer(comm, "ddp", test=make_data(230), collate=counting, precision="fp32")
    seen.clear()
    x, labels = make_data(230)
    want = nn.cross_entropy(plain_model().forward(x, nn.Context(training=False))[0], labels)[0].mean()
    with in_float32():
        expect_close("The loss", trainer.evaluate()["loss"], want, tolerance=1e-4)
    total = sum(comm.all_gather_objects(sum(seen)))
    likely = "every rank runs the whole set, or the set is run once for each figure."
    expect(total == 230, f"The ranks loaded {total} examples in all, but there are 230.", likely)


@on_ranks(2)
def test_no_examples_give_nan(comm):
    with np.errstate(all="ignore"):
        result = make_trainer(comm, "ddp").evaluate()
    is_nan = all(isinstance(result[name], float) and np.isnan(result[name]) for name in ("loss", "accuracy"))
    expect(is_nan, f"Without test examples the result is {result}.", remember("both figures are then NaN."))
