"""A guard against parameters that a model holds where they get no name, and so would never train."""

from collections import deque
from collections.abc import Iterable, Iterator
from types import ModuleType

from minitrain.errors import UsageError, warn
from minitrain.nn.parameter import Parameter


def refuse_unnamed_parameters(model: object, named: Iterable[Parameter]) -> None:
    """One that has values already may be meant to keep them, as in a teacher model: that is only a warning."""
    seen = {id(parameter) for parameter in named}
    waiting = deque([(type(model).__name__, model)])
    while waiting:
        path, value = waiting.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if not isinstance(value, Parameter):
            waiting.extend((f"{path}.{key}", inner) for key, inner in _contents(value))
            continue
        message = (
            f"the parameter at {path} would never train: parameters are found only in layers' attributes, "
            "and in lists, tuples and dicts there"
        )
        if not hasattr(value, "data"):
            raise UsageError(message)
        if not value.frozen:
            warn(f"{message}. Freeze it if that is meant")
            return


def _contents(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from enumerate(value)
    elif not isinstance(value, type | ModuleType):
        yield from getattr(value, "__dict__", {}).items()
        for slot in getattr(type(value), "__dataclass_fields__", ()):
            yield slot, getattr(value, slot, None)
