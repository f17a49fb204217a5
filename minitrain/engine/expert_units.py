"""Take the experts out of the chain's units. Each mixture's become a unit on the ranks that hold them.

This is done on one rank too, so that every mesh runs the same code and gets the same bits.
"""

import copy
from dataclasses import replace
from typing import Any

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.comm.mesh import Mesh
from minitrain.engine.grouping import ChainLink
from minitrain.engine.guards.layers import guarded
from minitrain.engine.options import EngineOptions
from minitrain.engine.token_blocks import BlockGradients, OfBlock
from minitrain.nn.experts import Experts, mixtures_in
from minitrain.nn.layer import walk
from minitrain.nn.mixed_precision import with_storage
from minitrain.parallel.experts import ExpertParallel
from minitrain.parallel.sharded_model import in_zero_stage, unit_for, with_inner
from minitrain.parallel.zero_stage import ZeroStage


class ExpertUnits:
    """`units` collects them, each in its ZeRO stage."""

    def __init__(self, mesh: Mesh, options: EngineOptions) -> None:
        self._mesh, self._options = mesh, options
        self.units: list[ZeroStage] = []
        self._replicas: Communicator | None = None

    def take_from(self, link: ChainLink) -> ChainLink:
        """The link with an `ExpertParallel` in the place of each mixture's experts."""
        if not (mixtures := mixtures_in(link.layer)):
            return link
        # A deep copy takes these for copies that it has made already, so only the layers are new.
        kept: dict[int, Any] = {id(m): m for _, m in walk(link.layer) if not isinstance(m, nn.Layer)}
        kept |= {id(each.experts): ExpertParallel(self._unit(each), self._mesh.experts) for each in mixtures}
        layer = copy.deepcopy(link.layer, kept)
        return replace(link, layer=layer, parameters=tuple(layer.named_parameters().values()), needs_dx=True)

    def _unit(self, mixture: nn.MixtureOfExperts) -> ZeroStage:
        options, group, replicas = self._options, self._mesh.experts, self._replica_group()
        each = mixture.count // group.size
        own = list(mixture.experts.layers.values())[group.rank * each :][:each]
        own = [guarded(with_storage(expert, options.storage_dtype)) for expert in own]
        layer: nn.Layer = Experts(own)
        if (blocks := options.block_count // options.cp_size) > 1:  # Each block's rows come apart.
            layer = BlockGradients(layer, blocks)
            layer.inner = Experts(
                [OfBlock(expert, block, layer) for expert in own for block in range(blocks)]
            )
        parameters = list(layer.named_parameters().values())
        name = f"{mixture.name}.experts".strip(".")
        unit = unit_for(name, layer, parameters, replicas.size, options.storage_dtype, replicas.meter)
        wrapped = in_zero_stage(unit, options.stage, replicas, options.exact)
        for inner in with_inner(wrapped):
            inner.unit.replicas = replicas
            self.units.append(inner)
        return wrapped

    def _replica_group(self) -> Communicator:
        mesh = self._mesh
        if self._replicas is None:
            self._replicas = mesh.expert_replicas
            # With overlap, another thread uses the sharding group.
            if self._options.overlap and mesh.expert_replicas is mesh.sharding:
                self._replicas = mesh.sharding.split(0)
                self._replicas.traffic = mesh.sharding.traffic
                self._replicas.add_in_trees_of(mesh.context.size)
        return self._replicas
