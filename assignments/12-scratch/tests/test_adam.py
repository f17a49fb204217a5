import numpy as np
from bench import build, examples, flat, in_both_precisions, in_step, tolerance, whole

from harness.checks import expect, expect_close, on_ranks, remember

SETTINGS = {"beta1": 0.8, "beta2": 0.95, "eps": 0.01}  # Such an eps makes the gradient's scale matter.
DEFAULTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8}


def change(gradients, lr, beta1, beta2, eps, corrected=True, eps_inside=False):
    """Adam's last step, from its two weighted means of all gradients so far."""
    ages = np.arange(len(gradients))[::-1]
    mean, square = (
        np.average(np.power(gradients, power), axis=0, weights=beta**ages)
        * (1 if corrected else 1 - beta ** len(ages))
        for beta, power in ((beta1, 1), (beta2, 2))
    )
    return -lr * mean / (np.sqrt(square + eps) if eps_inside else np.sqrt(square) + eps)


def check_updates(comm, dtype, given, limits):
    """A step for each limit, which is `clip_norm` as a multiple of the gradient's norm."""
    model, adam, raw, clipped = build(comm, dtype=dtype, **given), DEFAULTS | given, [], []

    def read(method):
        return flat(whole(model, method, dtype=dtype)).astype(np.float64)

    for step, limit in enumerate(limits, 1):
        model.accumulate(*examples(3, step, comm.rank, dtype=dtype), 3 * comm.size)
        before, lr = read("weights"), 0.1 / step
        raw.append(read("gradients"))
        clipped.append(raw[-1] * min(limit or 1, 1))
        with in_step(comm, "update"):
            model.update(lr, **({"clip_norm": limit * float(np.linalg.norm(raw[-1]))} if limit else {}))
        if limit:
            likely = remember(
                "the norm is that of the whole gradient: of all layers, and of all ranks' shards."
            )
            scaled = [*clipped[:-1], raw[-1] * limit]
            suspects = {
                "the gradient was not clipped.": change(raw, lr, **adam),
                "a gradient below the limit was scaled up to it.": change(scaled, lr, **adam),
            }
        else:
            likely = remember(
                "compare with the handout's equations. t counts updates from 1, once for all layers."
            )
            suspects = {
                "the means are not corrected for starting at 0.": change(raw, lr, **adam, corrected=False),
                "eps is inside the square root.": change(raw, lr, **adam, eps_inside=True),
                "the running means are not kept from step to step.": change(raw[-1:], lr, **adam),
                "beta1, beta2 and eps are not the ones given.": change(raw, lr, **DEFAULTS),
                "the weights did not move: the shards were not written to.": 0 * before,
            }
        what, want = f"The weights' change in step {step}", change(clipped, lr, **adam)
        moved = read("weights") - before
        expect_close(what, moved, want, likely, suspects=suspects, tolerance=tolerance(dtype))
        expect(not read("gradients").any(), "After update the gradient is not zero.", "it was not cleared.")


@on_ranks(1, 3)
def test_three_steps(comm):
    in_both_precisions(lambda dtype: check_updates(comm, dtype, SETTINGS, [None] * 3))
    check_updates(comm, np.float64, {}, [None] * 2)


@on_ranks(2, 3)
def test_clipping(comm):
    in_both_precisions(lambda dtype: check_updates(comm, dtype, SETTINGS, [0.1, 3, 0.5]))
