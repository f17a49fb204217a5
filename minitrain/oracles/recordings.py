"""Recorded references: the notes of real framework runs, folded small enough to ship.

A tensor is folded into at most 32 sums of its entries, each entry with a fixed random sign. Unlike in a
sample, every entry counts; unlike in a plain sum, errors do not cancel, and moving entries about shows.
"""

import json
import math
from pathlib import Path

import numpy as np

from minitrain.oracles.cases import Case
from minitrain.oracles.references import exchange
from minitrain.oracles.references.exchange import Array, Tensors
from minitrain.randomness import uniform_per_example

FOLDER = Path(__file__).with_name("recorded")
_SUMS = 32


def fold(tensor: Array) -> Array:
    """Divided by √(entries per sum), which keeps the entries' size and so the meaning of a bound."""
    if tensor.size <= _SUMS:
        return tensor.reshape(-1).astype(np.float64)
    rows = -(-tensor.size // _SUMS)
    padded = np.zeros(rows * _SUMS)
    padded[: tensor.size] = tensor.reshape(-1)
    signs = np.where(uniform_per_example(np.arange(rows), _SUMS, "fold") < 0.5, -1, 1)
    with np.errstate(invalid="ignore"):  # An overflowed gradient stays not finite.
        sums: Array = (signs * padded.reshape(rows, _SUMS)).sum(axis=0)
    return sums / math.sqrt(rows)


def folded(notes: Tensors, inputs: Tensors) -> Tensors:
    """With the inputs too, so that a recording made from others is known to be stale, not to disagree."""
    start = np.concatenate([tensor.ravel() for tensor in exchange.named_under("weights/", inputs).values()])
    given = {"0/inputs/starting weights": start, "0/inputs/first batch": inputs["x"][0]}
    tensors = given | {key: value for key, value in notes.items() if key[0].isdigit()}
    series = {key: value for key, value in notes.items() if "/" not in key}
    return series | {key: fold(value) for key, value in tensors.items()}


def save(case: Case, notes: Tensors) -> None:
    """All tensors go in one array: a zip file's entry is larger than a folded tensor."""
    tensors = {key: value for key, value in notes.items() if "/" in key}
    packed = {key: value for key, value in notes.items() if key not in tensors and key != "seconds"}
    packed["sizes"] = np.array(json.dumps({key: value.size for key, value in tensors.items()}).encode())
    packed["values"] = np.concatenate(list(tensors.values()))
    np.savez_compressed(FOLDER / f"{case}.npz", **packed)  # type: ignore[arg-type]


def load(case: Case) -> Tensors:
    notes = exchange.load(FOLDER / f"{case}.npz")
    sizes = json.loads(notes.pop("sizes").item())
    values = np.split(notes.pop("values"), np.cumsum(list(sizes.values()))[:-1])
    return notes | dict(zip(sizes, values, strict=True))
