"""Starting weights from elsewhere: what `--init-from` names."""

from collections.abc import Callable, Mapping
from pathlib import Path

from minitrain import nn
from minitrain.comm.shared_errors import on_each_rank
from minitrain.engine.engine import Engine
from minitrain.errors import UsageError
from minitrain.interop.huggingface.gpt2 import gpt2_weights_for, is_gpt2_source
from minitrain.interop.pytorch.layouts import Layouts, layouts_of
from minitrain.interop.pytorch.safetensors_file import SUFFIX, exported_weights
from minitrain.nn.arrays import Array
from minitrain.runs.folder import checkpoint_path
from minitrain.runs.stored_weights import CheckpointWeights


def start_from(source: str, engine: Engine, layouts: Callable[[], Layouts]) -> None:
    """Every rank reads the source itself, one tensor at a time. It must have all of the model's tensors."""

    def opened() -> Mapping[str, Array]:
        weights = open_weights(source, engine.model, layouts)
        for name in (*engine.model.named_parameters(), *engine.model.named_buffers()):
            if name not in weights:
                raise UsageError(f"{source} is from another model: it has no {name}")
        return weights

    with engine.bookkeeping.without_deadline():
        engine.load_weights(on_each_rank(engine.bookkeeping, opened))


def open_weights(
    source: str | Path, model: nn.Layer, layouts: Callable[[], Layouts] | None = None
) -> Mapping[str, Array]:
    """The tensors of a run folder, a checkpoint, an export or a GPT-2, as `model` names and holds them."""
    if is_gpt2_source(source):
        return gpt2_weights_for(source, model)
    if Path(source).suffix.lower() == SUFFIX:
        return exported_weights(Path(source), layouts or (lambda: layouts_of(model)))
    return CheckpointWeights(checkpoint_path(source))
