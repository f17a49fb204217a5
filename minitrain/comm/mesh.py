"""A mesh: the ranks as a grid of pipeline stages × replicas × context-parallel ranks × tensor-parallel ranks."""

from weakref import WeakKeyDictionary

from minitrain.comm.communicator import Communicator
from minitrain.errors import UsageError

# MPI has room for only so many groups, so meshes of one shape share theirs.
_GROUPS: WeakKeyDictionary[Communicator, dict[tuple[int, ...], dict[str, Communicator]]] = WeakKeyDictionary()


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

    tensor: Communicator
    context: Communicator
    data: Communicator
    pipeline: Communicator
    sharding: Communicator
    experts: Communicator
    expert_replicas: Communicator

    def __init__(
        self, world: Communicator, tp_size: int = 1, pp_size: int = 1, cp_size: int = 1, ep_size: int = 1
    ) -> None:
        shape = tp_size, pp_size, cp_size, ep_size
        if min(shape) < 1 or world.size % (tp_size * pp_size * cp_size * ep_size):
            sizes = " × ".join(str(size) for axis, size in enumerate(shape) if axis < 2 or size != 1)
            raise UsageError(f"{world.size} rank(s) do not divide into groups of {sizes}")
        self.world = world
        known = {} if max(shape) == 1 else _GROUPS.setdefault(world, {})
        if shape not in known:
            known[shape] = _all_groups(world, *shape)
        vars(self).update(known[shape])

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
        twin = object.__new__(Mesh)
        vars(twin).update({name: group.with_own_counters() for name, group in vars(self).items()})
        return twin


def make_groups(world: Communicator, tp_size: int, pp_size: int) -> list[Communicator]:
    """This rank's tensor, data and pipeline groups, each numbered along its axis. Collective."""
    replicas = world.size // (tp_size * pp_size)
    strides_and_sizes = (1, tp_size), (tp_size, replicas), (tp_size * replicas, pp_size)
    return [_line(world, *axis) for axis in strides_and_sizes]


def _all_groups(
    world: Communicator, tp_size: int, pp_size: int, cp_size: int, ep_size: int
) -> dict[str, Communicator]:
    """Context and expert parallelism add no ranks to the three plain axes: they subdivide the middle one."""
    if tp_size == pp_size == cp_size == ep_size == 1:
        tensor, sharding, pipeline = world.alone(), world, world.alone()
    else:
        tensor, sharding, pipeline = make_groups(world, tp_size, pp_size)
    context = _line(sharding, 1, cp_size)
    data = _line(sharding, cp_size, sharding.size // cp_size) if cp_size > 1 else sharding
    experts = _line(data, 1, ep_size)
    expert_replicas = sharding.split(experts.rank) if ep_size > 1 else sharding
    for group in (sharding, expert_replicas):
        group.add_in_trees_of(cp_size)  # A replica's context ranks hold the terms of one micro-batch.
    for axis, group in {"tensor": tensor, "context": context, "experts": experts}.items():
        group.axis = axis if group.size > 1 else ""
    return {
        "tensor": tensor,
        "context": context,
        "data": data,
        "pipeline": pipeline,
        "sharding": sharding,
        "experts": experts,
        "expert_replicas": expert_replicas,
    }


def _line(world: Communicator, stride: int, size: int) -> Communicator:
    """A line is named by its first rank."""
    return world.split(world.rank - world.rank // stride % size * stride) if size > 1 else world.alone()
