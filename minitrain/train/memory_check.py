"""Whether a batch fits in memory, asked before the first step: the kernel's own answer is a kill."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

import numpy as np

from minitrain.comm.shared_errors import on_each_rank
from minitrain.engine.precision import as_input
from minitrain.errors import RunError, UsageError
from minitrain.machine import available_memory
from minitrain.meter.activations import Activations, activations
from minitrain.nn.hyperparameters import is_built_in
from minitrain.train.activation_memory import footprints_by_name, in_flight, share_of_window, split_chain
from minitrain.train.callbacks import Training

# A layer's temporaries, as so many of the largest array: at least, and at most. What is refused cannot fit,
# and what is advised does.
_FEWEST_TEMPORARIES, _MOST_TEMPORARIES = 2, 12
_SHARE_ADVISED = 0.75


class OutOfMemory(RunError, MemoryError):
    """One message on the command line, and still a MemoryError to a program."""


@contextmanager
def explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except OutOfMemory:
        raise
    except MemoryError as error:
        raise OutOfMemory(
            f"out of memory{f' ({error})' if str(error) else ''}. Try a lower --micro-batch-size or "
            "--eval-batch-size, or --recompute; `minitrain plan` shows what fits"
        ) from error


def require_memory(trainer: Training) -> Activations | None:
    """Collective. Returns what an example takes on this rank, if that is known.

    The model state is in place by now, so only the batches count.
    """
    settings, comm = trainer.settings, trainer.engine.bookkeeping
    own = _expected_activations(trainer)
    by_rank = comm.all_gather_objects((own, trainer.engine.mesh.pipeline.rank))
    known = [(each, rank) for each, rank in by_rank if each is not None]
    if not known:
        return None
    examples = largest_micro_batch(trainer)
    batch = min(settings.batch_size, trainer.train_examples.count)
    rounds = -(-batch // (examples * trainer.engine.mesh.data.size))

    def held(counts: list[float]) -> list[float]:
        return [each.kept * counts[rank] + each.recomputed for each, rank in known]

    def require(examples: int, sizes: list[float], advised: list[float], advice: str) -> None:
        """`sizes` are each rank's bytes per example, now and once the advice is taken."""
        sharing, largest = comm.ranks_on_machine, [each.largest for each, _ in known]
        available = available_memory(sharing)
        needed = examples * (fmean(sizes) + _FEWEST_TEMPORARIES * fmean(largest)) * sharing
        if needed > available:
            fitting = _SHARE_ADVISED * available / sharing / (max(advised) + _MOST_TEMPORARIES * max(largest))
            raise UsageError(
                f"the batch is too large for memory: {examples:,} examples at a time need at least "
                f"{needed / 1e9:,.2f} GB of activations on this machine, and {available / 1e9:,.2f} GB are "
                "available. Try " + advice.format(1 << max(int(fitting).bit_length() - 1, 0))
            )

    def check() -> None:
        advice = "--pipeline 1f1b " * (settings.pipeline == "gpipe" and settings.pp_size > 1)
        advice += "--micro-batch-size {}, which keeps the batch and adds up its gradients"
        advice += ", or --recompute" * (not settings.recompute)
        require(examples, held(in_flight(settings, rounds)), held([*range(settings.pp_size, 0, -1)]), advice)
        evaluating = [each.in_evaluation for each, _ in known]
        chunk = min(settings.eval_batch_size, trainer.test_examples.count)
        require(chunk, evaluating, evaluating, "--eval-batch-size {}")

    on_each_rank(comm, check)
    return own


def largest_micro_batch(trainer: Training) -> int:
    settings = trainer.settings
    return min(settings.micro_batch_on(trainer.comm.size), settings.batch_size, trainer.train_examples.count)


def _expected_activations(trainer: Training) -> Activations | None:
    """None for layers or a data set of the user's own, whose code is run for real steps alone."""
    settings, examples = trainer.settings, trainer.train_examples
    layers = trainer.model.named_layers().values()
    if not examples.count or not all(map(is_built_in, layers)):
        return None
    if examples.arrays is not None:
        x = examples.arrays[0][:1].copy()
    elif "data_description" in trainer.about:  # A recipe's.
        x, _ = examples.load(np.arange(1), settings)
    else:
        return None
    links = split_chain(trainer.model, settings.slice_count, settings.tp_size)
    try:
        x = as_input(x, settings.master_dtype, settings.storage_dtype)
        x, context = share_of_window(x, settings)
        found = footprints_by_name(links, x, settings.storage_dtype, context=context)
    except (ValueError, TypeError, LookupError):  # A collate may reshape the inputs, or the step will object.
        return None
    groups = dict.fromkeys(unit.layers for unit in trainer.engine.units)  # Tied copies repeat their unit's.
    return activations([[found[name] for name in group] for group in groups if group], settings.recompute)
