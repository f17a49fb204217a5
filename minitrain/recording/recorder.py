"""The Recorder stands around an Engine for a few steps. Neither the Engine nor a layer knows of it."""

import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from minitrain.engine.engine import Engine
from minitrain.nn.arrays import Array
from minitrain.nn.checks.wrapping import Wrapping
from minitrain.parallel.state import UnitState
from minitrain.recording.collectives import CollectiveRecorder
from minitrain.recording.entries import Collective, Entry, Key, Recording, joined
from minitrain.recording.fingerprint import fingerprint
from minitrain.recording.layers import LayerRecorder
from minitrain.recording.parts import Part, parameter_parts


class Recorder:
    """Records the steps that `engine` takes between `start` and `stop`. It changes no bit of them."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._world = engine, engine.mesh.world
        self._recording = Recording()
        self._layers = LayerRecorder(engine, self._note)
        self._wrapping = Wrapping()

    def start(self) -> None:
        engine, wrapping = self._engine, self._wrapping
        self._layers.attach(wrapping)
        wrapping.wrap(engine, "_sum_gradients", self._sum_gradients)
        wrapping.wrap(engine, "update", self._update)
        groups = [*engine.mesh.groups.items()]
        for state in engine._optimizer.states:
            groups.append(("expert_replicas", state.comm))  # Unless it is one of the others.
            for method, during in (("before_update", "reduction"), ("after_update", "update")):
                wrapping.wrap(state.zero_stage, method, partial(self._at, during, state.zero_stage.unit.name))
        for name, group in groups:
            if group.size > 1:
                CollectiveRecorder(group, name, self._world, self._note_collective).attach(wrapping)

    def stop(self) -> Recording:
        """All ranks' entries, on every rank. Collective."""
        self.abandon()
        own, self._recording = self._recording, Recording()
        return joined(self._engine.bookkeeping.all_gather_objects(own))

    def abandon(self) -> None:
        self._wrapping.undo()

    @property
    def _step(self) -> int:
        return self._engine.position.step + 1

    def _at(self, during: str, unit: str, method: Any) -> None:
        with self._layers.at((during, unit, None)):
            method()

    def _sum_gradients(self, sum_gradients: Any) -> None:
        if not self._engine._summed:
            self._at("reduction", "", sum_gradients)
            for state in reversed(self._trained_units()):
                self._note_shards(Key(self._step, "summed gradient"), state, state.zero_stage.gradients)

    def _update(self, update: Any, lr: float, *, loss: float = 0.0) -> Any:
        step = self._step
        self._note_whole(Key(step, "loss"), loss)
        with self._layers.at(("update", "", None)):
            record = update(lr, loss=loss)
        self._note_whole(Key(step, "gradient norm"), record.get("gradient_norm"))
        self._note_whole(Key(step, "learning rate"), lr)
        for state in self._trained_units():
            self._note_shards(Key(step, "updated weights"), state, state.weights)
        for name, buffer in self._engine._tensors.own_buffers.items():
            self._note_whole(Key(step, "running average", tensor=name), buffer.data)
        self._layers.end_step()
        return record

    def _trained_units(self) -> list[UnitState]:
        return [state for state in self._engine._optimizer.states if not state.zero_stage.unit.frozen]

    def _note_shards(self, key: Key, state: UnitState, owned: Array) -> None:
        """A ZeRO shard is a part of its tensor with zeros around it, since zeros add nothing to a fingerprint."""
        is_shard = len(owned) < state.layout.size
        number = self._engine._optimizer.states.index(state)
        shard_of = f"unit {number} of {state.comm.ranks_in(self._world)}" if is_shard else ""
        for parameter in state.layout.parameters:
            if parameter.name in state.parts:
                in_tensor, in_owned = state.parts[parameter.name]
                tensor = np.zeros(parameter.shape, owned.dtype)
                tensor.reshape(-1)[in_tensor] = owned[in_owned]
                self._note(key._replace(tensor=parameter.name), parameter_parts(tensor, parameter), shard_of)

    def _note_whole(self, key: Key, x: Array | float | None) -> None:
        if x is not None:
            self._note(key, [(None, None, fingerprint(np.asarray(x)))])

    def _note(self, key: Key, parts: Iterable[Part], shard_of: str = "") -> None:
        for block, slice_, each in parts:
            of_part = key._replace(block=block, slice=slice_)
            entry = Entry(of_part, (self._world.rank,), each, self._layers.order, shard_of)
            self._recording.entries.append(entry)

    def _note_collective(self, **call: Any) -> None:
        """With `overlap` it runs on a second thread, while the first has moved on to another layer."""
        during, layer, micro_batch = self._layers.position
        if threading.current_thread().name.startswith("minitrain overlap"):
            layer, micro_batch = "", None
        elif not during and call["group"] in ("tensor", "context"):  # Outside the layers, only it uses these.
            during = "loss"
        where: dict[str, Any] = {"during": during, "layer": layer, "micro_batch": micro_batch}
        self._recording.collectives.append(Collective(self._step, self._world.rank, **where, **call))
