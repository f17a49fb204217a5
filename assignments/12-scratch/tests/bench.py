"""What the tests share. They see your model only through the handout's contract."""

import ast
import re
import sys
import time
import tracemalloc
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import zero3_mlp

from harness.checks import expect, expect_close, random, remember, symptom
from harness.failures import Wrong
from minitrain.comm import CollectiveMismatch

SEED = int(random("bench").integers(2**32))
WIDTHS = (6, 7, 11, 5)  # Layers of 49, 88 and 60 parameters.
DEEP = (200,) * 15 + (3,)
SLACK = 150_000  # Bytes of activations and Python objects: less than a layer of DEEP.
ALLOWED = ("rank", "size", "all_gather", "reduce_scatter", "all_reduce", "broadcast", "barrier")


class Bare:
    """The part of a Communicator that the handout allows, so that every byte is counted."""

    def __init__(self, comm):
        vars(self).update({name: getattr(comm, name) for name in ALLOWED})

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        raise Wrong(f"comm.{name} is not allowed here. You may use {', '.join(ALLOWED)}.")


@cache
def yours(name):
    for node in ast.walk(ast.parse(Path(zero3_mlp.__file__).read_bytes())):
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for module in [node.module or "."] if isinstance(node, ast.ImportFrom) else modules:
            is_allowed = module.partition(".")[0] in ("numpy", *sys.stdlib_module_names)
            expect(
                is_allowed or module in ("minitrain", "minitrain.comm", "minitrain.nn.arrays"),
                f"zero3_mlp.py imports {module}, which is not allowed. Use NumPy and the `comm` that you get.",
            )
    expect(hasattr(zero3_mlp, name), f"zero3_mlp.py has no {name} yet.")
    return getattr(zero3_mlp, name)


def stream(*key):
    """Like `random`, which reads the manifest and so leaves garbage that would count as the model's memory."""
    return np.random.default_rng([SEED, *repr(key).encode()])


def draw_layers(widths, dtype=np.float64):
    for index, (inputs, outputs) in enumerate(pairwise(widths)):
        rng = stream("layer", index)
        weight = (rng.normal(size=(inputs, outputs)) * (2 / inputs) ** 0.5).astype(dtype)
        yield weight, rng.uniform(0.05, 0.3, outputs).astype(dtype)


def examples(count, *key, widths=WIDTHS, dtype=np.float64):
    rng = stream("examples", *key)
    return rng.normal(size=(count, widths[0])).astype(dtype), rng.integers(widths[-1], size=count)


def build(comm, widths=WIDTHS, dtype=np.float64, **adam):
    return yours("ShardedMLP")(Bare(comm), draw_layers(widths, dtype), **adam)


def tolerance(dtype):
    return 1e-8 if dtype == np.float64 else 1e-3


def in_both_precisions(check):
    check(np.float64)
    try:
        check(np.float32)
    except (Wrong, TypeError, ValueError, CollectiveMismatch) as error:
        likely = "an array is float64 whatever the layers' type is, as np.zeros makes it without a dtype."
        expect(False, f"This works in float64, but not in float32: {symptom(error)}", likely)


@contextmanager
def in_step(comm, call, likely="a collective that only some ranks make."):
    """The ranks meet after the call. Otherwise one that skipped a collective would run ahead."""
    try:
        yield
        comm.with_own_counters().barrier()
    except CollectiveMismatch as error:
        if "barrier()" not in str(error):
            raise
        expect(
            False, re.sub(r"barrier\(\) at .*", f"had left {call}, and made no such call", str(error)), likely
        )


IDLE = "an idle rank skipped a collective. One without examples must still make every call."


def whole(model, method, widths=WIDTHS, dtype=np.float64):
    """[W, b, W, b, …] from `weights` or `gradients`."""
    arrays = []
    for index, shape in enumerate(pairwise(widths)):
        pair = getattr(model, method)(index)
        expect(isinstance(pair, tuple | list) and len(pair) == 2, f"{method}({index}) must return a pair.")
        found, wanted = [np.shape(array) for array in pair], [shape, shape[1:]]
        likely = "the padding was not cut off, or the matrix is not (inputs, outputs)."
        expect(found == wanted, f"{method}({index}) has the shapes {found}, not {wanted}.", likely)
        for array in pair:
            expect(array.dtype == dtype, f"{method}({index}) is {array.dtype}, not {np.dtype(dtype)}.")
        arrays += [array.copy() for array in pair]
    return arrays


def flat(arrays):
    return np.concatenate([array.ravel() for array in arrays])


def start(widths=WIDTHS, dtype=np.float64):
    return [array.astype(np.float64) for pair in draw_layers(widths, dtype) for array in pair]


def true_logits(arrays, x):
    for index in range(0, len(arrays), 2):
        x = (x * (x.real > 0) if index else x) @ arrays[index] + arrays[index + 1]
    return x


def true_loss(arrays, x, labels):
    """Summed over the examples."""
    logits = true_logits(arrays, x)
    logits = logits - logits.real.max(axis=1, keepdims=True)
    return np.sum(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(x)), labels])


def true_gradient(arrays, x, labels):
    """Without a backward pass: f(w + ih) = f(w) + ih·f′(w), to the last digit when h is tiny."""
    arrays, slopes = [array.astype(complex) for array in arrays], [np.zeros(array.shape) for array in arrays]
    for array, slope in zip(arrays, slopes, strict=True):
        for index in np.ndindex(array.shape):
            array[index] += 1e-30j
            slope[index] = true_loss(arrays, x, labels).imag / 1e-30
            array[index] = array[index].real
    return slopes


def check_gradient(comm, rounds, widths=WIDTHS, dtype=np.float64):
    """In round k, rank r has rounds[k][r] examples."""
    model, arrays, size = build(comm, widths, dtype), start(widths, dtype), sum(map(sum, rounds))
    count, close = len(flat(arrays)), tolerance(dtype)
    pieces = np.zeros((len(rounds), comm.size, count))
    for number, counts in enumerate(rounds):
        data = [examples(n, number, rank, widths=widths, dtype=dtype) for rank, n in enumerate(counts)]
        x, labels = data[comm.rank]
        with in_step(comm, "accumulate", *([IDLE] if 0 in counts else [])):
            given = x.copy(), labels.copy()
            loss = model.accumulate(*given, size)
        expect(all(map(np.array_equal, given, (x, labels))), "accumulate changed x or labels in place.")
        want = true_loss(arrays, x, labels)
        suspects = {
            "it was divided by this rank's count of examples, not by batch_size.": want / max(len(x), 1),
            "it was not divided by batch_size.": want,
            "this is all ranks' loss. Return this rank's.": sum(true_loss(arrays, *d) for d in data) / size,
        }
        likely = remember("it is this rank's examples' −log softmax(logits)[label], summed, over batch_size.")
        expect_close("The loss", loss, want / size, likely, suspects=suspects, tolerance=close)
        pieces[number] = [flat(true_gradient(arrays, *pair)) / size for pair in data]

    got, want = flat(whole(model, "gradients", widths, dtype)), pieces.sum(axis=(0, 1))
    shares = size / np.maximum(rounds, 1)[..., None]
    suspects = {
        "this is the mean over ranks. Dividing by batch_size was enough.": want / comm.size,
        "it was not divided by batch_size.": want * size,
        "each round overwrites the one before, instead of adding to it.": pieces[-1].sum(axis=0),
        "it was divided by the rank's count of examples, not by batch_size.": (pieces * shares).sum((0, 1)),
    }
    own = np.isclose(got, pieces.sum(axis=0), rtol=0, atol=close * np.abs(want).max()).any(axis=0).all()
    ends = np.cumsum([array.size for array in arrays])
    for index in reversed(range(len(arrays))):  # In backward's order, so that the first fault is named.
        part, layer = slice(ends[index] - arrays[index].size, ends[index]), index // 2
        likely = remember(
            "the later layers are right, so look at how dy gets here: through their W, and through a ReLU."
        )
        if index % 2 == 0:
            likely = remember(
                "db is right, and so is dy. dW needs the layer's input, as it was after the ReLU."
            )
        elif layer == len(widths) - 2:
            likely = remember(
                "the loss is right, so look at its gradient; db is the sum of that over the examples."
            )
        if own and comm.size > 1:
            likely = "each shard holds one rank's gradient; the other ranks' were never added."
        named = {text: values[part] for text, values in suspects.items()}
        what = f"d{'Wb'[index % 2]} of layer {layer}"
        expect_close(what, got[part], want[part], likely, suspects=named, tolerance=close)


def one_step(comm, model, widths, dtype, check=lambda call: None):
    """Two rounds and an update. `check` is called after each."""
    for number in range(2):
        model.accumulate(*examples(1, number, comm.rank, widths=widths, dtype=dtype), 2 * comm.size)
        check("accumulate")
    model.update(0.01, clip_norm=0.1)
    check("update")


def bytes_held(limit):
    """The bytes of all live arrays, counted again for two seconds if they reach `limit`.

    While the watchdog thread tells a waiting rank where this one is, it keeps a finished call's variables alive.
    """
    for pause in 0, 0.5, 1.5:
        time.sleep(pause)
        traces = tracemalloc.take_snapshot().traces
        held = sum(trace.size for trace in traces if trace.domain == np.lib.tracemalloc_domain)
        if held < limit:
            break
    return held


@contextmanager
def watching_memory(comm, widths, dtype, kept, peaks=None):
    """Yields a check for after each call. It counts every array that is alive, however it was made."""
    layers = [(inputs + 1) * outputs * np.dtype(dtype).itemsize for inputs, outputs in pairwise(widths)]
    state = 4 * sum(layers) / comm.size

    def check(call):
        peak, held = tracemalloc.get_traced_memory()[1], bytes_held(state + SLACK)
        problem = f"After {call} the rank holds {held:,} bytes, but four shards are {state:,.0f}."
        expect(held < state + SLACK, problem, kept[call])
        excess = (peak - state - SLACK) / max(layers)
        problem = f"During {call} the rank held {excess:.1f} whole layers beside its shards; 6 are allowed."
        expect(not peaks or excess < 6, problem, peaks and peaks[call])
        tracemalloc.reset_peak()

    build(comm, (2, 2), dtype)  # Whatever is imported on first use is not the model's.
    tracemalloc.start()
    try:
        yield check
    finally:
        tracemalloc.stop()


def check_is_sharded(comm, widths=DEEP, dtype=np.float64):
    likely = "whole layers are kept, or a shard is a slice of one, which keeps all of it alive."
    with watching_memory(comm, widths, dtype, {"__init__": likely}) as check:
        model = build(comm, widths, dtype)
        check("__init__")
    return model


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


ROUNDS = "the ranks disagree on the number of rounds. One that has run out of examples must still take part."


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
