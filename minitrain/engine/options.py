"""The Engine's options, checked once. A new one is a field here, and its flag goes in cli/common/flags.py."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from minitrain import validation
from minitrain.engine import precision as precisions
from minitrain.engine.scheduling import ScheduleSource
from minitrain.errors import UsageError
from minitrain.meter.formulas import SHARDED, STORAGE_BYTES
from minitrain.nn.arrays import DType
from minitrain.optim.loss_scale import LossScale

_MOST_LISTED = 1024


@dataclass(frozen=True, kw_only=True)
class CommonOptions:
    """Those that an Engine and a Trainer's Settings both take. docs/own-loop.md and docs/mesh.md explain them."""

    stage: str = "zero3"  # The ZeRO stage.
    precision: str = "fp32"
    seed: int = 0
    exact: bool = False
    bucket_size: int = 512 * 1024
    recompute: bool = False
    overlap: bool = False

    clip_norm: float | None = None
    ema: float = 0.0
    loss_scale: float | None = None

    tp_size: int = 1
    slices: int | None = None
    pp_size: int = 1
    pipeline: ScheduleSource = "1f1b"
    virtual_stages: int | None = None
    cp_size: int = 1
    context_blocks: int | None = None
    ep_size: int = 1

    @property
    def storage_dtype(self) -> DType:
        return precisions.storage_dtype(self.precision)

    @property
    def master_dtype(self) -> DType:
        return precisions.master_dtype(self.precision)

    @property
    def bucket_elements(self) -> int:
        return self.bucket_size // self.storage_dtype.itemsize

    @property
    def slice_count(self) -> int:
        return self.slices or self.tp_size

    @property
    def block_count(self) -> int:
        return self.context_blocks or self.cp_size

    @property
    def mesh_ranks(self) -> int:
        """The number of ranks must be a multiple of this."""
        return self.tp_size * self.pp_size * self.cp_size * self.ep_size

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)


@dataclass(frozen=True, kw_only=True)
class EngineOptions(CommonOptions):
    l2: float = 0.0
    split_logits: bool = False  # Whether the loss can work on one rank's share of the logits.

    def __post_init__(self) -> None:
        validation.one_of("stage", self.stage, SHARDED)
        validation.one_of("precision", self.precision, STORAGE_BYTES)
        for name in ("exact", "recompute", "overlap", "split_logits"):
            self._set(name, bool(getattr(self, name)))
        for name in ("seed", "bucket_size", "tp_size", "pp_size", "cp_size", "ep_size"):
            least = 0 if name in ("seed", "bucket_size") else 1
            self._set(name, validation.whole_number(name, getattr(self, name), least))
        if self.virtual_stages is not None:
            self._set("virtual_stages", validation.whole_number("virtual_stages", self.virtual_stages, 1))
        self._set("slices", slices_for(self.slices, self.tp_size, self.exact))
        self._set("context_blocks", blocks_for(self.context_blocks, self.cp_size, self.exact))
        self._set("clip_norm", validation.amount("clip_norm", self.clip_norm or 0))
        self._set("l2", validation.amount("l2", self.l2))
        self._set("ema", validation.share("ema", self.ema))
        usual = LossScale.value if self.precision == "fp16" else 0  # bf16 needs none: it has float32's range.
        self._set(
            "loss_scale",
            validation.scale("loss_scale", usual if self.loss_scale is None else self.loss_scale),
        )


def least_ranks(options: Mapping[str, Any]) -> int:
    """As many as the mesh of these options needs, and at least two."""
    return max(math.prod(options.get(f"{axis}_size", 1) for axis in ("tp", "pp", "cp", "ep")), 2)


def slices_for(slices: int | None, tp_size: int, exact: bool) -> int:
    if slices is None and exact and tp_size > 1:
        raise UsageError(
            "--exact with --tp-size needs --slices, since its default depends on the number of ranks"
        )
    return tp_size if slices is None else validation.whole_number("slices", slices, least=1)


def blocks_for(blocks: int | None, cp_size: int, exact: bool) -> int:
    if blocks is None and exact and cp_size > 1:
        raise UsageError(
            "--exact with --cp-size needs --context-blocks, since its default depends on the number of ranks"
        )
    blocks = cp_size if blocks is None else validation.whole_number("context_blocks", blocks, least=1)
    if not _can_share(blocks, cp_size, exact):
        fitting = [
            size for size in range(1, min(blocks, _MOST_LISTED) + 1) if _can_share(blocks, size, exact)
        ]
        rule = "divide it" if blocks % cp_size else "equal it or be a power of two, in an exact run"
        raise UsageError(
            f"with --context-blocks {blocks}, --cp-size must {rule}: it can be {', '.join(map(str, fitting))}, "
            f"not {cp_size}"
        )
    return blocks


def _can_share(blocks: int, ranks: int, exact: bool) -> bool:
    """For equal bits, a rank's blocks must be one whole branch of the tree in which the blocks are added."""
    return blocks % ranks == 0 and (not exact or ranks == blocks or ranks.bit_count() == 1)
