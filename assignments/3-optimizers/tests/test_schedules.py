import numpy as np

from harness.checks import expect_close, random, remember
from minitrain.optim.schedules import cosine, one_cycle, step_decay

FLAT = remember("past its end, the curve must stay flat instead of swinging back.")


def wave(start, end, steps):
    """Half a cosine wave is a squared cosine of half the angle."""
    return end + (start - end) * np.cos(np.linspace(0, np.pi / 2, steps + 1)) ** 2


def drawn():
    rng = random("schedule")
    return float(rng.uniform(0.01, 1)), int(rng.integers(21, 60))


def test_step_decay():
    lr, every = drawn()
    rates = [step_decay(t, lr, every) for t in range(3 * every)]
    want = np.repeat([lr, 0.9 * lr, 0.81 * lr], every)
    expect_close(
        "The rate by t", rates, want, remember("the rate falls in steps, first at t = every: use //.")
    )


def test_cosine():
    lr, total = drawn()
    rates = [cosine(t, lr, total) for t in range(total + 1)]
    expect_close(
        "The rate by t", rates, wave(lr, 0, total), remember("it is lr at t = 0, and 0 at t = total.")
    )
    expect_close("lr + the rate at t = 2·total", lr + cosine(2 * total, lr, total), lr, FLAT)


def test_one_cycle():
    lr, total = drawn()
    peak = int(0.3 * total)
    want = [*wave(lr / 25, lr, peak)[:-1], *wave(lr, lr / 250_000, total - peak)]
    likely = remember(f"the peak is at t = {peak} of {total}, and each wave has a progress of its own.")
    expect_close("The rate by t", [one_cycle(t, lr, total) for t in range(total + 1)], want, likely)
    expect_close(
        "The rate at t = 2·total", one_cycle(2 * total, lr, total), lr / 250_000, FLAT, tolerance=1e-6
    )
