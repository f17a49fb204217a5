"""Wrap some objects' methods for a while. Their classes stay as they are, so other runs pay nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any


class Wrapping:
    def __init__(self) -> None:
        self._wrapped: dict[tuple[int, str], tuple[object, object]] = {}

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """From now on `owner.name(…)` calls `wrapper(the method, …)`. A method is wrapped only once."""
        if (id(owner), name) not in self._wrapped:
            self._wrapped[id(owner), name] = owner, vars(owner).get(name)
            vars(owner)[name] = partial(wrapper, getattr(owner, name))

    def undo(self) -> None:
        while self._wrapped:
            (_, name), (owner, earlier) = self._wrapped.popitem()
            del vars(owner)[name]
            if earlier is not None:
                vars(owner)[name] = earlier
