from harness.checks import expect_close, random, remember
from minitrain.optim.loss_scale import LossScale


def values(scale, steps):
    """The value after each step: "." is a finite one, and "x" an overflow."""
    history = []
    for step in steps:
        scale.update(step == ".")
        history.append(scale.value)
    return history


def test_an_overflow_halves_the_value_but_not_below_1():
    likely = remember("the value halves, and stops at 1.")
    expect_close(
        "The value after each overflow, from 6,", values(LossScale(6.0), "xxxx"), [3, 1.5, 1, 1], likely
    )


def test_each_interval_of_finite_steps_doubles_it():
    n = int(random("interval").integers(3, 9))
    want = [8] * (n - 1) + [16] * n + [32]
    likely = remember(f"it doubles at finite step {n} exactly, and the count then starts again.")
    expect_close("The value after each step", values(LossScale(8.0, n), "." * 2 * n), want, likely)


def test_an_overflow_restarts_the_count():
    history = values(LossScale(8.0, 3), "..x...")
    expect_close("The value after each of ..x...", history, [8, 8, 4, 4, 4, 8], "finite_steps was not reset.")
