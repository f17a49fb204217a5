"""What the tests share. They see your model only through the handout's contract."""

import ast
import re
import sys
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import zero3_mlp

from harness.checks import expect, random, symptom
from harness.failures import Wrong
from minitrain.comm import CollectiveMismatch

SEED = int(random("bench").integers(2**32))
WIDTHS = (6, 7, 11, 5)  # Layers of 49, 88 and 60 parameters.
DEEP = (200,) * 15 + (3,)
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
