"""Check which examples `train` gives your model, and in which rounds."""

import numpy as np
from bench import WIDTHS, Bare, build, examples, flat, in_step, tolerance, whole, yours
from gradient_checks import true_loss

from harness.checks import expect, expect_close, remember

ROUNDS = "the ranks disagree on the number of rounds. One that has run out of examples must still take part."


def check_training(comm, count, batch_size, micro_batch_size, steps, widths=WIDTHS, dtype=np.float64):
    """`train` must do what plain steps on whole batches do with your own model, which has its own tests."""
    inputs, labels = examples(count, "train", widths=widths, dtype=dtype)
    model, plain, history = build(comm, widths, dtype, eps=0.1), build(comm, widths, dtype, eps=0.1), []
    starts = range(0, count, batch_size)
    batches = [np.arange(count)[starts[step % len(starts)] :][:batch_size] for step in range(steps)]
    for batch in batches:
        mine = batch[: len(batch) * (comm.rank == 0)]
        history.append(
            true_loss(whole(plain, "weights", widths, dtype), inputs[batch], labels[batch]) / len(batch)
        )
        plain.accumulate(inputs[mine], labels[mine], len(batch))
        plain.update(0.05)

    spy = Spy(model, inputs)
    with in_step(comm, "train", ROUNDS):
        losses = yours("train")(spy, Bare(comm), inputs, labels, batch_size, micro_batch_size, steps, 0.05)
    expect(len(spy.steps) == steps + 1, f"train made {len(spy.steps) - 1} updates in {steps} steps.")
    for step, batch in enumerate(batches):
        check_dealing(comm, f"Step {step + 1}", spy.steps[step], batch, micro_batch_size)
        problem = f"Step {step + 1} has {len(batch)} examples, but batch_size was given as {spy.sizes[step]}."
        expect(
            spy.sizes[step] == {len(batch)},
            problem,
            remember("a short batch is a mean over its own examples."),
        )
    likely = remember(
        "a step's loss is the sum of what `accumulate` returned, over all rounds and all ranks."
    )
    expect_close("The list of losses", losses, history, likely, tolerance=tolerance(dtype))
    got, want = (flat(whole(each, "weights", widths, dtype)) for each in (model, plain))
    likely = "`lr` was not passed on as it is, or labels were dealt differently from their inputs."
    expect_close("The trained weights, end to end,", got, want, likely, tolerance=tolerance(dtype))


class Spy:
    """Stands in for the model, and notes which examples it is given in each round of each step."""

    def __init__(self, model, inputs):
        self.model, self.rows = model, {row.tobytes(): index for index, row in enumerate(inputs)}
        self.steps, self.sizes = [[]], [set()]

    def __getattr__(self, name):
        return getattr(self.model, name)

    def note(self, x):
        rows = [self.rows.get(row.tobytes()) for row in x]
        expect(
            None not in rows,
            "The model was given a row that is not in `inputs`.",
            "padding, or another dtype.",
        )
        self.steps[-1].append(rows)

    def logits(self, x):
        self.note(x)
        return self.model.logits(x)

    def accumulate(self, x, labels, batch_size):
        self.note(x)
        self.sizes[-1].add(int(batch_size))
        return self.model.accumulate(x, labels, batch_size)

    def update(self, *arguments, **named):
        self.steps.append([])
        self.sizes.append(set())
        return self.model.update(*arguments, **named)


def check_dealing(comm, what, rounds, batch, micro_batch_size):
    dealt = [rows for rank in comm.all_gather_objects(rounds) for rows in rank]
    seen = sorted(row for rows in dealt for row in rows)
    likely = remember("batches are consecutive; the last may be short; then they begin again at 0.")
    if len(set(seen)) < len(seen):
        likely = "several ranks compute the same example. Each goes to exactly one."
    expect(seen == list(batch), f"{what} used the examples {seen}, not {batch[0]} to {batch[-1]}.", likely)
    largest, fewest = max(map(len, dealt)), -(-len(batch) // (comm.size * micro_batch_size))
    expect(
        largest <= micro_batch_size,
        f"{what} had a micro-batch of {largest}; the limit is {micro_batch_size}.",
    )
    problem = f"{what} took {len(rounds)} rounds, but {fewest} would do."
    expect(len(rounds) == fewest, problem, "a round is not filled. Each one costs its passes, however empty.")
