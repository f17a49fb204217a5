"""A sharded model's whole tensors, in and out, while no rank holds more than one unit of them at a time."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from minitrain import nn
from minitrain.comm.mesh import Mesh
from minitrain.comm.shared_errors import on_each_rank
from minitrain.engine.guards.ranks import checksum, require_agreement
from minitrain.errors import UsageError, warn
from minitrain.nn.arrays import Array
from minitrain.nn.layer import is_under, tensors_of
from minitrain.nn.lora import is_adapter
from minitrain.nn.parameter import RunningAverage
from minitrain.parallel.sharded_optimizer import ShardedOptimizer
from minitrain.parallel.slicing import SplitParameter
from minitrain.parallel.state import UnitState


class FullTensors:
    """Every method but `put` is collective. An `array` is "weights", "ema" or one of the optimiser's names."""

    def __init__(
        self, model: nn.Layer, buffers: Iterable[RunningAverage], optimizer: ShardedOptimizer, mesh: Mesh
    ) -> None:
        """`model` is the whole one, as the user made it. `buffers` are those of the layers that this rank runs."""
        self.model = model
        self.optimizer = optimizer
        self.comm = mesh.world
        self.dtype = optimizer.states[0].weights.dtype
        self._mesh = mesh
        self.parameters = model.named_parameters()
        self.shapes = {name: tensor.shape for name, tensor in tensors_of(model).items()}
        self.own_buffers = {buffer.name: buffer for buffer in buffers}
        self._states: dict[str, list[UnitState]] = {}  # Several, if the parameter is tied across units.
        self._split: dict[str, SplitParameter] = {}
        for state in optimizer.states:
            for parameter in state.layout.parameters:
                self._states.setdefault(parameter.name, []).append(state)
                if isinstance(parameter, SplitParameter):
                    self._split[parameter.name] = parameter
        # Not every rank has every layer, in a pipeline or among experts.
        self._holders: dict[str, list[int]] = {}
        for rank, names in enumerate(self.comm.all_gather_objects([*self._states, *self.own_buffers])):
            for name in names:
                self._holders.setdefault(name, []).append(rank)

    def gather(
        self, names: Iterable[str], owned: Callable[[UnitState], Array]
    ) -> Iterator[tuple[str, Array]]:
        """These parameters from each unit's `owned` array, and these buffers. They may be live views.

        A tensor's ZeRO shards are joined, then its tensor-parallel shares. Then it goes to the ranks that lack it.
        """
        gathered: dict[str, Array] = {}
        for name in names:
            if name in self.own_buffers:
                tensor = self.own_buffers[name].data
            elif name in self._states:
                if name not in gathered:
                    gathered.clear()
                    state = self._states[name][0]
                    gathered = state.gather(owned(state), state.comm.with_own_counters())
                tensor = gathered[name]
                if name in self._split:
                    tensor = self._split[name].whole_of(tensor, self._mesh.tensor)
            else:
                tensor = np.empty(self.shapes[name], self.dtype)
            if len(holders := self._holders[name]) < self.comm.size:
                self.comm.broadcast(tensor, holders[0])
            yield name, tensor
            del tensor

    def weights(self) -> Iterator[tuple[str, Array]]:
        """The master weights and the buffers, in name order."""
        return self.gather(sorted(self.shapes), lambda state: state.weights)

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for _, tensor in self.weights():
            digest.update(tensor.data)
        return digest.hexdigest()

    def put(self, array: str, name: str, tensor: Array) -> None:
        """Keep this rank's part of a whole tensor. Weights come into use with the optimiser's `publish`."""
        if name in self.own_buffers:
            self.own_buffers[name].data[...] = tensor
        for state in self._states.get(name, ()):
            if name in state.parts:
                state.put(array, name, self._split[name].share_of(tensor) if name in self._split else tensor)

    def initialize(self, seed: int, given: Mapping[str, Array]) -> None:
        """Start from the values that are `given`, and otherwise from the initialisers."""

        def values_of(name: str) -> Array:
            return given[name] if name in given else self.parameters[name].initial_value(seed)

        advice = (
            "Every rank must put the same values in `data`, and an initialiser must draw from its `rng` alone"
        )
        require_agreement(self.comm, {f"the data of {name}": "set" for name in given}, advice)
        self._set({**self.parameters, **given}, values_of, advice)

    def load(self, named: Mapping[str, Array], part: str) -> None:
        """All of `named` that lies under the dotted name `part`. Nothing changes unless all of it fits."""
        keys = on_each_rank(self.comm, lambda: self._matching(named, part))
        advice = "Every rank must load the same weights"
        require_agreement(self.comm, {f"{name} among the weights": "present" for name in keys}, advice)
        missing = [name for name in self.shapes if is_under(name, part) and name not in keys]
        if not any(map(is_adapter, keys)):  # The plain model's weights are what LoRA starts from.
            missing = [name for name in missing if not is_adapter(name)]
        if missing and self.comm.rank == 0:
            warn(
                f"the weights lack {len(missing)} of the model's tensors, such as {missing[0]}, which stay as they "
                "are. If that is meant, name what to load with `part`"
            )
        self._set(keys, lambda name: np.asarray(named[keys[name]]), advice)

    def _set(self, names: Iterable[str], values_of: Callable[[str], Array], advice: str) -> None:
        """Make one tensor at a time, and only those that this rank owns some of. The EMA starts there too."""
        checksums = {}
        for name in filter(self._owns_some_of, names):
            tensor = values_of(name)
            checksums[f"the checksum of {name}"] = checksum(tensor) if self.comm.size > 1 else 0
            for array in ("weights", *{"ema"} & {*self.optimizer.state_names(name)}):
                self.put(array, name, tensor)
        require_agreement(self.comm, checksums, advice, partial=True)
        self.optimizer.publish(frozen_too=True)

    def _owns_some_of(self, name: str) -> bool:
        return name in self.own_buffers or any(name in state.parts for state in self._states.get(name, ()))

    def _matching(self, named: Mapping[str, Array], part: str) -> dict[str, str]:
        """The key in `named` of each tensor to load. A part's keys may have its name in front, or not."""
        if not isinstance(named, Mapping):
            raise UsageError(f"weights are a mapping from names to arrays, not a {type(named).__name__}")
        if not any(is_under(name, part) for name in self.shapes):
            raise UsageError(f"the model has no part named {part!r}")
        keys = {key: key for key in named if is_under(key, part)}
        relative = {f"{part}.{key}": key for key in named}
        if part and (not keys or relative.keys() <= self.shapes.keys()):
            keys = relative
        if not keys:
            raise UsageError("there are no weights to load")
        for name, key in keys.items():
            if name not in self.shapes:
                raise UsageError(
                    f"the model has no tensor {name}; its names are like {next(iter(self.shapes))}"
                )
            if not self._owns_some_of(name):
                continue
            tensor = np.asarray(named[key])
            if tensor.shape != self.shapes[name]:
                raise UsageError(
                    f"{name} is {self.shapes[name]} in the model, but {tensor.shape} in the weights"
                )
            if tensor.dtype.kind in "OSUc" or not np.isfinite(tensor).all():
                raise UsageError(f"the weights' {key} holds values that are not finite numbers")
        return keys
