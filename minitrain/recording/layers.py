"""Record what goes into and comes out of each layer, in both passes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from minitrain import nn
from minitrain.engine.engine import Engine
from minitrain.engine.token_blocks import PerBlock
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.checks.wrapping import Wrapping
from minitrain.nn.containers import Wrapper
from minitrain.nn.kernels.half import narrow
from minitrain.nn.layer import is_plain, members, walk
from minitrain.nn.lora import LoRA
from minitrain.parallel.experts import ExpertParallel
from minitrain.parallel.sharded_model import OuterUnit
from minitrain.parallel.slicing import Slicing
from minitrain.recording.entries import Key
from minitrain.recording.parts import Part, Tokens, activation_parts, parameter_parts, split_after

Activity = tuple[str, str, int | None]  # The pass, the layer or unit, and the micro-batch.


@dataclass(frozen=True)
class _Use:
    """What a layer's backward pass must know of its forward pass. Caches are left as they are."""

    key: Key
    tokens: Tokens
    x_split: int | None
    y_split: int | None


@dataclass
class _Visit:
    """One micro-batch in one unit."""

    micro_batch: int
    earlier_uses: Counter[str]  # Of each layer, in the units before this one on any rank.
    split: int | None  # Of the latest activation; see `activation_parts`.
    units_after: int
    blocks_begun: set[int | None] = field(default_factory=set)  # In the backward pass.
    in_backward: bool = False
    uses: dict[tuple[str, int | None], list[_Use]] = field(default_factory=lambda: defaultdict(list))
    late: list[tuple[_Use, nn.Parameter]] = field(default_factory=list)  # Gradients that a W pass will make.
    cache: Cache = None  # Kept alive, so that its id stays its own.

    def is_from_loss(self, tokens: Tokens) -> bool:
        """Whether this is the first dy that the last unit gets for these tokens."""
        begun, self.blocks_begun = self.blocks_begun, {*self.blocks_begun, *tokens.blocks}
        return not self.units_after and not (
            begun and (None in self.blocks_begun or begun & {*tokens.blocks})
        )


class LayerRecorder:
    """`note(key, parts)` takes each tensor. `position` says what is running, for the collectives."""

    def __init__(self, engine: Engine, note: Callable[[Key, Iterable[Part]], None]) -> None:
        self.position: Activity = "", "", None
        self.order = 0  # See `Entry`.
        self._engine, self._note = engine, note
        self._slicing = Slicing(engine.options.slice_count, engine.options.tp_size, engine.mesh.tensor)
        self._own_blocks = engine.options.block_count // engine.options.cp_size
        self._micro_batches: dict[int, tuple[int, nn.Context]] = {}  # By the id of the context.
        self._visits: dict[int, _Visit] = {}  # By the id of the unit's cache.
        self._visit: _Visit | None = None
        self._block: int | None = None  # Which of this rank's blocks a backward pass is at, if it takes one.
        self._latest: tuple[object, object, list[Part]] = None, None, []

    def attach(self, wrapping: Wrapping) -> None:
        engine = self._engine
        wrapping.wrap(engine, "_new_pass", self._new_pass)
        placement, own_units = engine._placement, iter(engine._model.units)
        uses, split = Counter[str](), None
        for number, (group, rank) in enumerate(zip(placement.groups, placement.ranks, strict=True), start=1):
            if rank == engine.mesh.pipeline.rank:
                zero_stage = next(own_units)
                unit = zero_stage.unit
                while isinstance(unit, OuterUnit):
                    unit = unit.inner
                start = uses.copy(), split, len(placement.groups) - number
                wrapping.wrap(zero_stage, "forward", partial(self._stage_forward, unit.name))
                wrapping.wrap(zero_stage, "backward", partial(self._stage_backward, unit.name))
                wrapping.wrap(unit, "forward", partial(self._unit_forward, start))
                wrapping.wrap(unit, "backward", self._unit_backward)
                self._attach_to(unit.layer, wrapping)
            for link in group:
                inside = walk(link.layer, every_name=True)
                uses.update(layer.name for _, layer in inside if isinstance(layer, nn.Layer))
                split = split_after(link.layer, split)

    def end_step(self) -> None:
        self._micro_batches.clear()
        self._visits.clear()
        self._latest = None, None, []

    @contextmanager
    def at(self, position: Activity) -> Iterator[None]:
        outer, self.position = self.position, position
        try:
            yield
        finally:
            self.position = outer

    def _attach_to(self, whole: nn.Layer, wrapping: Wrapping) -> None:
        """Wrappers and plain containers differ from mesh to mesh, and compute nothing, so they are passed over."""
        layers = [layer for _, layer in walk(whole) if isinstance(layer, nn.Layer)]
        in_a_lora = {id(part) for layer in layers if isinstance(layer, LoRA) for _, part in members(layer)}
        for layer in layers:
            is_container = is_plain(layer, nn.Sequential) or is_plain(layer, nn.Chain)
            if isinstance(layer, ExpertParallel):
                wrapping.wrap(layer, "forward", self._unrecorded)
                wrapping.wrap(layer, "backward", self._unrecorded)
            elif isinstance(layer, PerBlock):
                wrapping.wrap(layer, "gradients_of_block", self._of_block)
            elif not (is_container or isinstance(layer, Wrapper) or id(layer) in in_a_lora):
                own = walk(layer) if isinstance(layer, LoRA) else members(layer)
                parameters = list(dict.fromkeys(each for _, each in own if isinstance(each, nn.Parameter)))
                wrapping.wrap(layer, "forward", partial(self._forward, layer, parameters))
                trained = [parameter for parameter in parameters if not parameter.frozen]
                wrapping.wrap(layer, "backward", partial(self._backward, layer, trained))

    def _new_pass(self, new_pass: Any, batch: Any, training: bool, number: int) -> Any:
        each, data = new_pass(batch, training, number), self._engine.mesh.data
        if training and each.examples:
            self._micro_batches[id(each.context)] = number * data.size + data.rank, each.context
        return each

    def _stage_forward(self, name: str, forward: Any, x: Array | None, context: nn.Context) -> Any:
        with self.at(("forward", name, self._micro_batches.get(id(context), (None,))[0])):
            return forward(x, context)

    def _stage_backward(self, name: str, backward: Any, dy: Array | None, cache: Cache) -> Any:
        visit = self._visits.get(id(cache))
        with self.at(("backward", name, visit.micro_batch if visit else None)):
            return backward(dy, cache)

    def _unit_forward(
        self, start: tuple[Any, ...], forward: Any, x: Array | None, context: nn.Context
    ) -> Any:
        if id(context) not in self._micro_batches:
            return forward(x, context)
        visit = self._visit = _Visit(self._micro_batches[id(context)][0], *start)
        self.order = -visit.units_after
        y, visit.cache = forward(x, context)
        self._visits[id(visit.cache)], self._visit = visit, None
        return y, visit.cache

    def _unit_backward(self, backward: Any, dy: Array | None, cache: Cache) -> Any:
        if (visit := self._visits.get(id(cache))) is None:
            return backward(dy, cache)
        late, visit.late, visit.in_backward, self._visit = visit.late, [], True, visit
        self.order = 1 + visit.units_after
        dx, self._visit = backward(dy, cache), None
        for use, parameter in late:
            self._weight_gradient(use, parameter)
        if not visit.late:
            del self._visits[id(cache)]
        return dx

    def _forward(
        self, layer: nn.Layer, parameters: list[nn.Parameter], forward: Any, x: Any, *rest: Any, **named: Any
    ) -> Any:
        visit, context = self._visit, rest[0] if rest else named["context"]
        if visit is None or visit.in_backward or context.indices is None:
            return forward(x, *rest, **named)  # Recomputation, too: the gradients will show if it is wrong.
        tokens = Tokens.of(context, self._engine.options.block_count)
        first, per_block = tokens.blocks[0], len(tokens.blocks) < self._own_blocks
        own_block = first % self._own_blocks if first is not None and per_block else None
        uses = visit.uses[layer.name, own_block]
        number = visit.earlier_uses[layer.name] + len(uses)
        key = Key(self._engine.position.step + 1, "", layer.name or "model", "", number, visit.micro_batch)
        if own_block:  # Each block starts where the first did.
            visit.split = visit.uses[layer.name, 0][len(uses)].x_split
        uses.append(use := _Use(key, tokens, visit.split, split_after(layer, visit.split)))

        self._activation(use, "input", x, use.x_split)
        for parameter in () if own_block else parameters:  # Later blocks use the same weights.
            weights = key._replace(what="weights", tensor=parameter.name)
            self._note(weights, parameter_parts(parameter.data, parameter))
        with self.at(("forward", key.layer, key.micro_batch)):
            result = forward(x, *rest, **named)
        visit.split = use.y_split
        if isinstance(result, tuple) and result:  # If not, a guard is about to say so.
            self._activation(use, "output", result[0], use.y_split)
        return result

    def _backward(
        self, layer: nn.Layer, trained: list[nn.Parameter], backward: Any, dy: Any, *rest: Any, **named: Any
    ) -> Any:
        visit = self._visit
        if visit is None or not (uses := visit.uses[layer.name, self._block]):
            return backward(dy, *rest, **named)
        use = uses.pop()
        what = "loss gradient" if visit.is_from_loss(use.tokens) else "output gradient"
        self._activation(use, what, dy, use.y_split)
        with self.at(("backward", use.key.layer, use.key.micro_batch)):
            dx = backward(dy, *rest, **named)
        for parameter in trained:
            if parameter.frozen:  # For the moment only; see split_backward.py.
                visit.late.append((use, parameter))
            else:
                self._weight_gradient(use, parameter)
        self._activation(use, "input gradient", dx, use.x_split)
        return dx

    def _activation(self, use: _Use, what: str, x: Any, split: int | None) -> None:
        """What one layer gives is usually what the next one takes, and is then read only once."""
        if isinstance(x, np.ndarray) and x.dtype.kind not in "OSUc":
            about = use.tokens.blocks, split, use.key.micro_batch
            is_taken = what in ("input", "output gradient")
            if not (is_taken and self._latest[0] is x and self._latest[1] == about):
                self._latest = x, about, list(activation_parts(x, use.tokens, self._slicing, split))
            self._note(use.key._replace(what=what), self._latest[2])

    def _weight_gradient(self, use: _Use, parameter: nn.Parameter) -> None:
        """In an exact run, `grad` starts at zero for each micro-batch and block."""
        block = use.tokens.blocks[0]
        if block is not None or self._engine.mesh.context.rank == 0:  # Of a whole window, only one counts.
            gradient = narrow(parameter.grad, self._engine.options.storage_dtype)
            key = use.key._replace(what="weight gradient", tensor=parameter.name)
            self._note(key, parameter_parts(gradient, parameter, block))

    @contextmanager
    def _of_block(self, of_block: Any, block: int, parameters: list[nn.Parameter]) -> Iterator[None]:
        self._block = block
        with of_block(block, parameters):
            yield
        self._block = None

    def _unrecorded(self, method: Any, *arguments: Any) -> Any:
        """Which tokens an expert gets at once depends on the mesh. Their mixture is recorded."""
        visit, self._visit = self._visit, None
        result, self._visit = method(*arguments), visit
        return result
