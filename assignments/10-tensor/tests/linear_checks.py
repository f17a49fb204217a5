"""Checks of the column-parallel and row-parallel layers, against a whole Linear."""

import numpy as np
from splits import NOT_SUMMED, WIDTH, check_gradients, draw, expect_sent, plain, run, same, share

from harness.checks import remember
from minitrain import nn
from minitrain.parallel.slicing import Slicing
from minitrain.parallel.tensor import ColumnParallelLinear, RowParallelLinear


def linear_case(inputs, outputs, lead, bias, dtype):
    weights = {"weight": draw("W", (inputs, outputs), dtype), "bias": draw("b", outputs, dtype)}
    weights = weights if bias else {"weight": weights["weight"]}
    x, dy = draw("x", (*lead, inputs), dtype), draw("dy", (*lead, outputs), dtype)
    return weights, x, dy, plain(nn.Linear(inputs, outputs, bias=bias), weights, x, dy)


def check_column(comm, slices, *, dtype, gather=False, parts=1, lead=(3, 4), bias=True):
    """Returns dx."""
    weights, x, dy, (y, dx, gradients) = linear_case(WIDTH, 72, lead, bias, dtype)
    layer = ColumnParallelLinear(WIDTH, 72, bias=bias)
    layer.split(Slicing(slices, comm.size, comm), gather=gather, parts=parts)
    own, own_gradients = (
        {n: share(a, comm, -1, parts) for n, a in named.items()} for named in (weights, gradients)
    )
    own_y, own_dy = (share(array, comm, -1, parts) for array in (y, dy))
    passes = run(comm, layer, own, x, dy if gather else own_dy)
    order = f" With parts={parts}, cut and join the slices by parts too." if parts > 1 else ""

    got, sent, calls = next(passes)
    likely = remember(
        "y holds the columns of this rank's share in their order, with their bias; all ranks' if `gather`."
    )
    suspects = {"the bias was not added.": own_y - own.get("bias", np.nan)}
    same(f"y (gather={gather})", got, y if gather else own_y, likely + order, suspects)
    expect_sent(comm, "forward", sent, calls, int(gather), y)

    got, sent, calls = next(passes)
    likely = remember("a share's gradient needs x, from the cache, and the rank's own columns of dy.")
    check_gradients(comm, next(passes), own_gradients, likely + order)
    suspects = {NOT_SUMMED: own_dy @ own["weight"].T} if comm.size > 1 else {}
    same("dx", got, dx, remember("every slice read all of x, so each has a term in dx.") + order, suspects)
    if slices == comm.size or comm.size != 3:
        expect_sent(comm, "backward", sent, calls, 2, x)
    return got


def check_row(comm, slices, *, dtype, gather=False, lead=(3, 4), bias=True):
    """Returns y."""
    weights, x, dy, (y, dx, gradients) = linear_case(72, WIDTH, lead, bias, dtype)
    layer = RowParallelLinear(72, WIDTH, bias=bias)
    layer.split(Slicing(slices, comm.size, comm), gather=gather)
    own, own_gradients = (
        named | {"weight": share(named["weight"], comm, 0)} for named in (weights, gradients)
    )
    passes = run(comm, layer, own, x if gather else share(x, comm), dy)

    result, sent, calls = next(passes)
    b, term = weights.get("bias", np.nan), share(x, comm) @ own["weight"]
    suspects = {
        "the bias was added once for each slice. It is whole on every rank.": y + (slices - 1) * b,
        "the bias was added once for each rank. It is whole on every rank.": y + (comm.size - 1) * b,
        "the bias was not added.": y - b,
        NOT_SUMMED: term + weights.get("bias", 0),
    }
    same(
        f"y (gather={gather})",
        result,
        y,
        remember("each slice of rows meets its own features of x."),
        suspects,
    )
    if slices == comm.size or comm.size != 3:
        expect_sent(comm, "forward", sent, calls, 2, y)

    got, sent, calls = next(passes)
    likely = remember("the gradients need the rank's own features of x, from the cache, and all of dy.")
    check_gradients(comm, next(passes), own_gradients, likely)
    likely = remember("dx has the features that x had: this rank's, or all ranks' if `gather`.")
    same(f"dx (gather={gather})", got, dx if gather else share(dx, comm), likely)
    expect_sent(comm, "backward", sent, calls, int(gather), x)
    return result
