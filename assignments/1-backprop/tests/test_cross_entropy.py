import numpy as np

from harness.checks import expect, expect_close, random
from layers import slopes
from minitrain.nn.losses import cross_entropy, log_softmax


def example():
    """Logits made from known probabilities: their logarithms, plus any constant in each row."""
    rng = random("logits")
    probabilities = rng.dirichlet(np.full(4, 3.0), size=6)
    return np.log(probabilities) + rng.normal(size=(6, 1)), rng.integers(4, size=6), probabilities


def test_log_softmax_works_along_the_last_axis():
    logits, _, probabilities = example()
    for shape in ((6, 4), (2, 3, 4)):
        want = np.log(probabilities).reshape(shape)
        expect_close("log_softmax", log_softmax(logits.reshape(shape)), want, "a sum along the wrong axis.")


def test_each_example_has_its_own_loss():
    logits, labels, probabilities = example()
    want = np.array([-np.log(row[label]) for row, label in zip(probabilities, labels, strict=True)])
    suspects = {"this is the mean. Return one loss per example.": want.mean(), "the sign is wrong.": -want}
    expect_close("losses", cross_entropy(logits, labels)[0], want, suspects=suspects)
    expect_close("logits afterwards", logits, example()[0], "they were changed in place.")


def test_the_gradient_is_that_of_the_sum():
    logits, labels, probabilities = example()
    want = slopes(lambda: np.sum(cross_entropy(logits, labels)[0]), logits)
    suspects = {
        "this is the gradient of the mean. The trainer divides by the batch size, not the loss.": want / 6,
        "the one-hot labels were not subtracted.": probabilities,
    }
    expect_close("dlogits", cross_entropy(logits, labels)[1], want, suspects=suspects, tolerance=1e-5)


def test_huge_logits_do_not_overflow():
    logits, labels = np.array([[1000.0, 0.0], [-1000.0, -1000.0]]), np.array([1, 0])
    likely = "exp overflowed or underflowed. Shift each row by its own maximum, and never take log(softmax)."
    with np.errstate(all="ignore"):
        losses, dlogits = cross_entropy(logits, labels)
    expect_close("losses for logits of ±1000", losses, [1000, np.log(2)], likely)
    expect_close("dlogits for logits of ±1000", dlogits, [[1, -1], [-0.5, 0.5]], likely)


def test_float32_stays_float32():
    logits, labels, _ = example()
    for name, array in zip(
        ("losses", "dlogits"), cross_entropy(logits.astype(np.float32), labels), strict=True
    ):
        likely = "np.eye or np.zeros made a float64 array, since it was not given the logits' dtype."
        expect(array.dtype == np.float32, f"For float32 logits, {name} is {array.dtype}.", likely)
