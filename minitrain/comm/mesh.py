"""A mesh: the ranks as a grid of pipeline stages × replicas × context-parallel ranks × tensor-parallel ranks."""

import copy

from minitrain.comm.communicator import Communicator


class Mesh:
    """rank = ((pipeline stage·DP + replica)·C + c)·T + t. An axis's group is the line through this rank along it.

    `tensor`           T ranks that split each layer. They talk the most, so they are neighbours.
    `context`          C ranks that split each window of tokens.
    `data`             DP ranks that hold the same part of the model and see other examples.
    `pipeline`         P ranks that hold consecutive layers.
    `sharding`         The DP·C ranks that hold the same weights. ZeRO shards over these.
    `experts`          X consecutive ranks of `data`, which share out the experts.
    `expert_replicas`  The DP·C/X ranks that hold the same experts.

    All share `world`'s meter, and each has its own guard and `traffic`.
    """

    def __init__(
        self, world: Communicator, tp_size: int = 1, pp_size: int = 1, cp_size: int = 1, ep_size: int = 1
    ) -> None:
        """Collective. The product of the sizes must divide the number of ranks."""
        self.world = world
        if tp_size == pp_size == cp_size == ep_size == 1:
            self.tensor, self.sharding, self.pipeline = world.alone(), world, world.alone()
        else:
            self.tensor, self.sharding, self.pipeline = make_groups(world, tp_size, pp_size)
        # Context and expert parallelism add no ranks to these three axes: they subdivide the middle one.
        sharding = self.sharding
        self.context = _line(sharding, 1, cp_size)
        self.data = _line(sharding, cp_size, sharding.size // cp_size) if cp_size > 1 else sharding
        self.experts = _line(self.data, 1, ep_size)
        self.expert_replicas = sharding.split(self.experts.rank) if ep_size > 1 else sharding
        for group in (sharding, self.expert_replicas):
            group.add_in_trees_of(cp_size)  # A replica's context ranks hold the terms of one micro-batch.
        for axis, group in {"tensor": self.tensor, "context": self.context, "experts": self.experts}.items():
            group.axis = axis if group.size > 1 else ""

    @property
    def sizes(self) -> dict[str, int]:
        """The length of each axis. "context" and "experts" are left out where they are 1."""
        sizes = {name: group.size for name, group in self.groups.items() if name != "expert_replicas"}
        return sizes | {"data": self.data.size}

    @property
    def groups(self) -> dict[str, Communicator]:
        """The groups that carry the model's traffic, by technique. Data parallelism's runs over `sharding`."""
        groups = {"data": self.sharding, "pipeline": self.pipeline, "tensor": self.tensor}
        if self.context.size > 1:
            groups["context"] = self.context
        if self.experts.size > 1:
            groups |= {"experts": self.experts, "expert_replicas": self.expert_replicas}
        return groups

    def with_own_counters(self) -> "Mesh":
        """The same groups with separate `traffic`, to keep bookkeeping out of the model's figures."""
        twin = copy.copy(self)
        vars(twin).update({name: group.with_own_counters() for name, group in vars(self).items()})
        return twin


def make_groups(world: Communicator, tp_size: int, pp_size: int) -> list[Communicator]:
    """This rank's tensor, data and pipeline groups, each numbered along its axis. Collective."""
    replicas = world.size // (tp_size * pp_size)
    strides_and_sizes = (1, tp_size), (tp_size, replicas), (tp_size * replicas, pp_size)
    return [_line(world, *axis) for axis in strides_and_sizes]


def _line(world: Communicator, stride: int, size: int) -> Communicator:
    """A line is named by its first rank."""
    return world.split(world.rank - world.rank // stride % size * stride) if size > 1 else world.alone()
