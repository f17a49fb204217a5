"""Try a user's layer against its own `split_rule`: with a false one, a mesh would compute another function."""

import copy
from dataclasses import replace

import numpy as np

from minitrain.errors import UsageError
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.containers import Wrapper
from minitrain.nn.forward_context import Context
from minitrain.nn.hyperparameters import is_built_in
from minitrain.nn.layer import Layer, SplitRule
from minitrain.parallel.slicing import Slicing
from minitrain.randomness import generator


def with_rule_checked(own: Layer, whole: Layer, slicing: Slicing) -> Layer:
    """`own` is the `whole` layer as this rank runs it."""
    return own if is_built_in(whole) or slicing.ranks == 1 else RuleChecked(own, whole, slicing)


class RuleChecked(Wrapper):
    """Before the first pass in each mode, runs both on random numbers. Only then is the input's shape known."""

    def __init__(self, own: Layer, whole: Layer, slicing: Slicing) -> None:
        super().__init__(own)
        self.name = own.name
        self._trial = _Trial(copy.deepcopy(whole), copy.deepcopy(own), slicing)

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        self._trial.run_once(x, context)
        return self.inner.forward(x, context)

    def backward(self, dy: Array, cache: Cache) -> Array:
        return self.inner.backward(dy, cache)


class _Trial:
    def __init__(self, whole: Layer, own: Layer, slicing: Slicing) -> None:
        self.whole, self.own, self.slicing = whole, own, slicing
        self.modes_tried: set[bool] = set()

    def run_once(self, x: Array, context: Context) -> None:
        if context.training in self.modes_tried:
            return
        self.modes_tried.add(context.training)
        with np.errstate(all="ignore"):
            fault = self._fault(x, replace(context, draws=None, loss_terms={}, kv_cache=None))
        faults = self.slicing.group.with_own_counters().all_gather_objects(fault)
        if fault := next(filter(None, faults), None):
            raise UsageError(
                f"layer {self.whole.name} ({type(self.whole).__name__}) says, by is_elementwise or split_rule(), that "
                f"it can run on a share of its features, but {fault}. Mend that, or let split_rule() return None"
            )

    def _fault(self, x: Array, context: Context) -> str | None:
        slicing, rule = self.slicing, self.whole.split_rule() or SplitRule()
        rng = generator("split rule")
        whole_x = rng.standard_normal((*x.shape[:-1], x.shape[-1] * slicing.ranks))
        whole_y, whole_cache = self.whole.forward(whole_x.copy(), context)
        if context.loss_terms:
            return "it adds a term to the loss"
        if rule.groups is None and whole_y.shape[-1] * rule.parts != whole_x.shape[-1]:
            return f"it turns {whole_x.shape[-1]} features into {whole_y.shape[-1]}"
        try:
            y, cache = self.own.forward(slicing.own(whole_x, parts=rule.parts), context)
        except ValueError as error:
            return f"on a share it fails with: {error}"
        if whole_y.shape[-1] % slicing.ranks or not _agree(y, slicing.own(whole_y)):
            return "its output then is not that share of its whole output"
        if context.training:
            dy = np.asarray(rng.standard_normal(whole_y.shape))
            dx = self.own.backward(slicing.own(dy).copy(), cache)
            whole_dx = self.whole.backward(dy, whole_cache)
            if whole_dx is not None and not _agree(dx, slicing.own(whole_dx, parts=rule.parts)):
                return "its dx then is not that share of its whole dx"
        return None


def _agree(found: Array, expected: Array) -> bool:
    return np.shape(found) == expected.shape and np.allclose(found, expected, 1e-4, 1e-6, equal_nan=True)
