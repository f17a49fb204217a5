"""Try an optimiser of one's own on a few numbers, for the mistakes that would train the wrong thing in silence."""

import copy
import math

import numpy as np

from minitrain import nn
from minitrain.errors import UsageError, warn
from minitrain.nn.arrays import Array
from minitrain.nn.hyperparameters import is_built_in
from minitrain.optim.optimizer import Optimizer, Rule


def checked_rules(optimizer: Optimizer, model: nn.Layer, *, warns: bool) -> dict[str, Rule]:
    """`optimizer.rules(model)`, once each optimiser in them has updated the smallest of its tensors."""
    parameters = model.named_parameters()
    if all(parameter.frozen for parameter in parameters.values()):
        raise UsageError("all of the model's parameters are frozen, so there is nothing to train")
    rules = optimizer.rules(model)
    largest_first = sorted(rules, key=lambda name: -parameters[name].size)
    for own, shape in {
        id(rules[n].optimizer): (rules[n].optimizer, parameters[n].shape) for n in largest_first
    }.values():
        if not is_built_in(own) and not _changes_weights(own, shape) and warns:
            warn(
                f"{type(own).__name__}.update leaves the weights as they are. Change them in place, as with -="
            )
    return rules


def _changes_weights(optimizer: Optimizer, shape: tuple[int, ...]) -> bool:
    shape = (8,) if optimizer.elementwise else shape
    start, gradient = (np.linspace(*ends, math.prod(shape)).reshape(shape) for ends in [(-1, 2), (3, -0.5)])
    updated = _updated(optimizer, start, gradient)
    if optimizer.elementwise:
        half = _updated(optimizer, start[:4], gradient[:4])
        if not np.array_equal(updated[:4], half, equal_nan=True):
            raise UsageError(
                f"{type(optimizer).__name__}.update is not elementwise, so its result would depend on the ZeRO "
                "stage and the number of ranks. Remove `elementwise = True`, and it is given whole tensors"
            )
    return not np.array_equal(updated, start)


def _updated(optimizer: Optimizer, start: Array, gradient: Array) -> Array:
    optimizer, weights = copy.deepcopy(optimizer), start.copy()
    state = {name: np.zeros_like(weights) for name in optimizer.state_names}
    for count in (1, 2, 3):
        lent = dict(state)
        returned = optimizer.update(weights, gradient.copy(), lent, lr=0.1, count=count, decay=True)  # type: ignore[func-returns-value]
        lost = [f"state[{name!r}]" for name in lent if lent[name] is not state.get(name)]
        if isinstance(returned, np.ndarray) and returned is not weights and np.array_equal(weights, start):
            lost.append("the weights")
        if lost:
            raise UsageError(
                f"{type(optimizer).__name__}.update makes a new array for {lost[0]}, which is then lost. Change it "
                "in place, as with -= or [...] =, and name all state in `state_names`"
            )
    return weights
