"""Guards for the layers that read sequences: NumPy would read token −1 as the last, and broadcast the rest."""

import numpy as np

from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.nn.checks.labels import require_outputs
from minitrain.nn.kernels.half import is_half, widen

IGNORED = -100  # A target that does not count, as in PyTorch.


def token_ids(tokens: Array, count: int) -> Array:
    """`tokens` as integers, if each is a whole number from 0 to `count` − 1."""
    tokens = np.asarray(tokens)
    if tokens.dtype.kind not in "iubf":
        raise UsageError(f"tokens must be integers, not {tokens.dtype} values")
    if tokens.dtype.kind == "f" and (broken := tokens != np.floor(tokens)).any():
        raise UsageError(f"tokens must be whole numbers, not {tokens[broken][0]}")
    if tokens.size and (float(tokens.min()) < 0 or float(tokens.max()) >= count):
        outside = tokens.min() if tokens.min() < 0 else tokens.max()
        raise UsageError(f"token {outside:.0f} is outside the vocabulary, which runs from 0 to {count - 1}")
    return tokens.astype(np.intp, copy=False)


def require_unrounded(tokens: Array) -> None:
    """A model's float inputs are stored in its precision, where large whole numbers turn into their neighbours."""
    exact_below = 2048 if tokens.dtype == np.float16 else 256
    if is_half(tokens.dtype) and (widen(tokens) >= exact_below).any():
        raise UsageError(
            f"{tokens.dtype} cannot tell tokens from {exact_below} on apart; pass them as integers"
        )


def token_targets(targets: Array, logits: Array) -> Array:
    """`targets` as integers (N, L), if each is IGNORED or one of the tokens of `logits` (N, L, V)."""
    require_outputs(logits)
    if np.ndim(logits) != 3 or np.shape(targets) != logits.shape[:2]:
        raise UsageError(
            "this loss takes logits (windows, length, vocabulary) and targets (windows, length), "
            f"not {np.shape(logits)} and {np.shape(targets)}"
        )
    ignored = np.asarray(targets) == IGNORED
    return np.where(ignored, IGNORED, token_ids(np.where(ignored, False, targets), logits.shape[2]))


def require_positions(x: Array, shape: tuple[int, ...], positions: Array | None = None) -> None:
    """That x is (N, L, C), for a table of `shape` (context, C)."""
    if x.ndim != 3 or x.shape[2] != shape[1]:
        raise UsageError(f"positions are added to inputs (windows, length, {shape[1]}), not {x.shape}")
    length = x.shape[1] if positions is None else positions.max(initial=0) + 1
    if length > shape[0]:
        raise UsageError(f"a window of {length} tokens is longer than the model's context of {shape[0]}")


def require_heads(x: Array, heads: int) -> None:
    if x.ndim != 3 or x.shape[2] % (3 * heads):
        raise UsageError(
            f"attention takes [Q | K | V] as (windows, length, 3C), where its {heads} heads divide C, "
            f"not {x.shape}"
        )


def require_grouped_heads(x: Array, heads: int, kv_heads: int) -> None:
    if x.ndim != 3 or x.shape[2] % (2 * (heads + 2 * kv_heads)):
        raise UsageError(
            f"attention with {heads} heads and {kv_heads} key-value heads takes (windows, length, "
            f"{heads + 2 * kv_heads}·D), where a head's size D is even, not {x.shape}"
        )
