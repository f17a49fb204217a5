import numpy as np

from harness.checks import expect_close, on_ranks
from minitrain import nn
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
