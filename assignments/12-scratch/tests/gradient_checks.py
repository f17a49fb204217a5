"""The true logits, loss and gradient, found without your model, and a check of yours against them."""

import numpy as np
from bench import IDLE, WIDTHS, build, examples, flat, in_step, start, tolerance, whole

from harness.checks import expect, expect_close, remember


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
