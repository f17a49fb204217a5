"""Try an optimiser of one's own on a few numbers, for the slips that would train the wrong thing in silence."""

import copy

import numpy as np

from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.nn.hyperparameters import is_built_in
from minitrain.optim.optimizer import Optimizer

_WEIGHTS, _GRADIENT = np.linspace(-1, 2, 8), np.linspace(3, -0.5, 8)


def doubt_about(rule: Optimizer) -> str | None:
    """Raises for what is surely wrong, and returns what may be meant."""
    if is_built_in(rule):
        return None
    whole, first_half = _updated(rule, slice(8)), _updated(rule, slice(4))
    if np.array_equal(whole, _WEIGHTS):
        return (
            f"{type(rule).__name__}.update leaves the weights as they are. Change them in place, as with -="
        )
    if not np.array_equal(whole[:4], first_half, equal_nan=True):
        return (
            f"{type(rule).__name__}.update is not elementwise. It sees slices of a flat buffer, never a layer's "
            "tensor, so its result will depend on the stage and the number of ranks"
        )
    return None


def _updated(rule: Optimizer, part: slice) -> Array:
    rule, weights = copy.deepcopy(rule), _WEIGHTS[part].copy()
    state = {name: np.zeros_like(weights) for name in rule.state_names}
    for count in (1, 2, 3):
        lent = dict(state)
        returned = rule.update(weights, _GRADIENT[part].copy(), lent, lr=0.1, count=count, decay=True)  # type: ignore[func-returns-value]
        lost = [f"state[{name!r}]" for name in lent if lent[name] is not state.get(name)]
        if (
            isinstance(returned, np.ndarray)
            and returned is not weights
            and np.array_equal(weights, _WEIGHTS[part])
        ):
            lost.append("the weights")
        if lost:
            raise UsageError(
                f"{type(rule).__name__}.update makes a new array for {lost[0]}, which is then lost. Change it in "
                "place, as with -= or [...] =, and name all state in `state_names`"
            )
    return weights
