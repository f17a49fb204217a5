"""BatchNorm normalises within a micro-batch, so for such a model the micro-batch size is part of the result."""

import itertools

import numpy as np

from minitrain import nn
from minitrain.errors import UsageError
from minitrain.nn.hyperparameters import is_built_in
from minitrain.train.examples import Examples
from minitrain.train.settings import Settings


def has_batch_statistics(model: nn.Layer) -> bool:
    return any(not buffer.frozen for buffer in model.named_buffers().values())


def default_micro_batch(settings: Settings, examples: int, ranks: int) -> int:
    """A replica's whole share, even in a pipeline, or the next larger size that leaves no example alone."""
    share = -(-settings.batch_size // settings.replicas_on(ranks))
    return next(size for size in itertools.count(share) if not leaves_one_alone(settings, examples, size))


def require_several_values(model: nn.Layer, settings: Settings, train: Examples) -> None:
    """Before the first step and on every rank, what BatchNorm would refuse later on one rank."""
    size = settings.micro_batch_size
    if not size or not train.count or not has_batch_statistics(model):
        return
    for batch in _batch_sizes(settings, train.count):
        if _leaves_one(batch, size) and (name := _dense_batch_norm(model, settings, train)):
            advice = "another --micro-batch-size" if batch > 1 else "another --batch-size, or --drop-last"
            raise UsageError(
                f"BatchNorm {name} needs more than one value per channel, but a batch of {batch} in "
                f"micro-batches of {size} leaves one example alone. Give {advice}"
            )


def leaves_one_alone(settings: Settings, examples: int, micro_batch: int) -> bool:
    """Whether that size cuts one example off a batch of several."""
    return any(batch > 1 and _leaves_one(batch, micro_batch) for batch in _batch_sizes(settings, examples))


def _batch_sizes(settings: Settings, examples: int) -> list[int]:
    """Of a full batch, and of an epoch's last one."""
    full, rest = divmod(examples, settings.batch_size)
    return [settings.batch_size] * bool(full) + [rest] * bool(rest and not settings.drop_last)


def _leaves_one(batch: int, micro_batch: int) -> bool:
    return micro_batch == 1 or batch % micro_batch == 1


def _dense_batch_norm(model: nn.Layer, settings: Settings, train: Examples) -> str | None:
    """The first that gets (N, C), and so one value per channel and example, as far as our own layers tell."""
    dense = np.ndim(train.load(np.arange(1), settings)[0]) == 2
    for name, layer in model.named_layers().items():
        if not is_built_in(layer) or isinstance(layer, nn.Embedding):
            break
        dense = dense or isinstance(layer, nn.Flatten | nn.GlobalAvgPool)
        if dense and isinstance(layer, nn.BatchNorm) and has_batch_statistics(layer):
            return name
    return None
