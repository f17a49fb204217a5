import numpy as np

from harness.checks import expect, expect_close, random, remember
from minitrain.nn.experts import combine, dispatch


def cases():
    """The last two of the experts are never chosen."""
    for shape, experts, active in ((5,), 5, 2), ((3, 40), 9, 3), ((6,), 4, 1):
        rng = random("case", shape)
        chosen = np.sort(rng.random((*shape, experts - 2)).argsort()[..., :active])
        order = np.array(sorted(range(chosen.size), key=lambda place: chosen.flat[place]))
        yield rng.normal(size=(*shape, 4)).astype(np.float32), chosen, experts, order


def test_dispatch():
    for x, chosen, experts, order in cases():
        rows, counts, got = dispatch(x.copy(), chosen.copy(), experts)
        want = [(chosen == expert).sum() for expert in range(experts)]
        expect_close("counts", counts, want, remember("there is a count for every expert, also if it is 0."))
        expect(np.shape(got) == order.shape, f"order has shape {np.shape(got)}, and not {order.shape}.")
        is_by_expert = np.array_equal(chosen.flat[got], chosen.flat[order])
        likely = "an expert's rows are not in the order of the tokens. NumPy's usual sort is not stable."
        expect_close(
            "order", got, order, likely if is_by_expert else remember("row i is for chosen.flat[order[i]].")
        )
        want = x.reshape(-1, 4)[order // chosen.shape[-1]]
        expect_close("rows", rows, want, remember("entries t·k to t·k + k − 1 of chosen.flat are token t's."))
        expect(rows.dtype == x.dtype, f"For float32 tokens, the rows are {rows.dtype}.")


def test_combine():
    for x, chosen, experts, order in cases():
        rng = random("results")
        want = rng.normal(size=(*chosen.shape, 4)).astype(np.float32)
        p, results = rng.random((*x.shape[:-1], experts), np.float32), want.reshape(-1, 4)[order]
        y, outputs = combine(results.copy(), order, p.copy(), chosen)
        suspects = {"`order` was applied again, and not undone.": results[order].reshape(want.shape)}
        rule = remember("outputs[…, j, :] is the result of expert chosen[…, j], not yet multiplied by p.")
        expect_close("outputs", outputs, want, rule, suspects=suspects)
        gates = np.take_along_axis(p, chosen, axis=-1)[..., None]
        suspects = {"the chosen probabilities were normalised again.": (gates * want).sum(-2) / gates.sum(-2)}
        rule = remember("y is the sum of the token's k outputs, each times its expert's p.")
        expect_close("y", y, (gates * want).sum(axis=-2), rule, suspects=suspects, tolerance=1e-5)
        expect(y.dtype == outputs.dtype == np.float32, "For float32 results, y and outputs must be float32.")
