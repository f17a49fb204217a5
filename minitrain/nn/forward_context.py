"""What a forward pass is told besides its input, and what it can add to the loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from minitrain.nn.arrays import Array
from minitrain.nn.kv_cache import KVCache


@dataclass
class LossTerm:
    """A number that a layer adds to the loss. `gradient` is ∂L/∂value, which an Engine sets before backward."""

    name: str
    value: float
    gradient: float = 1.0
    share: float = 1.0  # Of the window, if the value is a mean over only some of its tokens.
    # For the logs: by a mixture's name, the tokens that each expert got.
    load: dict[str, Array] | None = None


@dataclass(frozen=True)
class Context:
    """The mode, the keys of the randomness, and the batch's side data."""

    training: bool = True
    seed: int = 0
    step: int = 0
    indices: Array | None = None  # Each example's position in the data set; by default 0, 1, 2, …
    draws: dict[str, int] | None = None  # How often each name has been used in this pass.
    documents: Array | None = None  # (N, L): the id of each token's document, which is all that it may read.
    # If x is only a part of its window: (L,), the place of each of its tokens there, and the window's length.
    places: Array | None = None
    window: int | None = None
    # (N, L) or (1, L): each token's place in its document. None stands for 0, 1, 2, …
    positions: Array | None = None
    kv_cache: KVCache | None = None  # When sampling: what attention keeps of the tokens before `places`.
    ring: Any = None  # Under context parallelism: how attention reaches the rest of the window.
    loss_terms: dict[tuple[str, int], LossTerm] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        if self.kv_cache is not None and self.training:
            raise ValueError("a key-value cache is for sampling, so it needs training=False")
        if self.positions is None:
            object.__setattr__(self, "positions", _positions(self.documents, self.places))

    @contextmanager
    def one_pass(self) -> Iterator["Context"]:
        """A context that counts `draws`: this one if an Engine or an outer container has begun the pass."""
        if self.draws is not None:
            yield self
            return
        draws: dict[str, int] = {}
        yield replace(self, draws=draws)
        draws.clear()  # So a layer that keeps its context, to run again in backward, draws as it did at first.

    def use(self, name: str) -> tuple[str, int]:
        """The name, and how often it was used earlier in this pass: a layer that runs twice gets two keys."""
        if self.draws is None:
            return name, 0
        earlier = self.draws.get(name, 0)
        self.draws[name] = earlier + 1
        return name, earlier

    def draw(self, name: str) -> tuple[int | str, ...]:
        """A key for random numbers that is new for each seed, step, layer name and use in this pass."""
        _, earlier = self.use(name)
        return (self.seed, self.step, name, earlier) if earlier else (self.seed, self.step, name)

    def add_loss(self, name: str, value: float) -> LossTerm:
        """Add `value`, a mean over this micro-batch, to the loss. A pass that is recomputed adds nothing more.

        Keep the term in the cache. In backward, add `term.gradient` · ∂value/∂v to the gradient of each v.
        """
        (key, earlier), share = self.use(f"loss term {name}"), 1.0
        if self.places is not None and self.window:  # Each part of a window has a term of its own.
            key, share = f"{key} from {self.places[0]}", len(self.places) / self.window
        term = self.loss_terms.setdefault((key, earlier), LossTerm(name, 0.0, share=share))
        term.value = float(value)
        return term

    def snapshot(self) -> "Context":
        """A copy that will draw what this one is about to."""
        return replace(self, draws=dict(self.draws or {}))


def _positions(documents: Array | None, places: Array | None) -> Array | None:
    """They count from 0 again wherever the document changes."""
    if documents is None:
        return None if places is None else places[None]
    if places is not None:
        raise ValueError("a part of a window needs `positions`, since its documents may have begun before it")
    places = np.arange(documents.shape[1])
    is_start = documents != np.roll(documents, 1, axis=1)
    positions: Array = places - np.maximum.accumulate(places * is_start, axis=1)
    return positions
