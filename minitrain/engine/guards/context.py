"""What context parallelism refuses, or warns of, while an Engine is built."""

from minitrain import nn
from minitrain.engine.grouping import chain_of
from minitrain.engine.guards.layers import guarded
from minitrain.engine.options import EngineOptions
from minitrain.engine.token_blocks import given_whole_window
from minitrain.errors import UsageError, warn


def require_context_fit(model: nn.Layer, ranks: int, options: EngineOptions) -> None:
    """For tensor and pipeline sizes that fit."""
    if options.block_count == 1:
        return
    if not any(isinstance(each, nn.CausalAttention | nn.Embedding) for each in model.named_layers().values()):
        raise UsageError(
            "--cp-size and --context-blocks split windows of tokens, but this model has no embedding and no attention"
        )
    others = options.tp_size * options.pp_size
    if ranks % (others * options.cp_size):
        left = ranks // others
        sizes = ", ".join(str(size) for size in range(1, left + 1) if left % size == 0)
        beside = f" with --tp-size {options.tp_size} and --pp-size {options.pp_size}" if others > 1 else ""
        raise UsageError(
            f"--cp-size {options.cp_size}{beside} needs a multiple of {others * options.cp_size} ranks from "
            f"mpirun. On {ranks} rank(s), --cp-size can be {sizes}"
        )


def advise_on_whole_windows(model: nn.Layer) -> None:
    if names := [name for link in chain_of(model) for name in given_whole_window(guarded(link.layer))]:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        warn(
            f"layer {names[0]}{more} may mix tokens, so every context rank runs it on the whole window. If it "
            "treats each token alone, set is_tokenwise = True on it"
        )
