"""What the Trainer refuses or warns of, kept out of the way of the step."""

import math
from pathlib import Path

from minitrain import nn
from minitrain.engine.guards.ranks import first_difference, require_agreement
from minitrain.errors import RunError, UsageError, warn
from minitrain.nn.losses import Loss
from minitrain.optim import Optimizer
from minitrain.runs.folder import CHECKPOINT, checkpoint_path
from minitrain.train.batch_statistics import require_several_values
from minitrain.train.callbacks import Record, Training
from minitrain.train.examples import Examples
from minitrain.train.from_settings import ENDING_SCHEDULES, l2_strength, learning_rate
from minitrain.train.settings import Settings

_MAY_DIFFER_BY_RANK = ("data", "test_data", "init_from", "timeout", "log_every", "tensorboard")
_SAMPLED = 64  # Examples that the ranks compare.


def check_start(trainer: Training, loss: Loss, own: Optimizer | None) -> None:
    """Collective, and before the Trainer has an Engine."""
    settings, train, test = trainer.settings, trainer.train_examples, trainer.test_examples
    comm = trainer.comm.with_own_counters()
    require_targets(test, loss)
    require_targets(train, loss)
    facts = {name: value for name, value in settings.as_dict().items() if name not in _MAY_DIFFER_BY_RANK}
    require_agreement(comm, facts, "Every rank must build the same Trainer")
    samples: dict[str, object] = {}
    for name, examples in {"training": train, "test": test}.items():
        samples[f"the number of {name} examples"] = examples.count
        samples[f"a hash of the {name} examples"] = examples.fingerprint(examples.count // _SAMPLED + 1)[:8]
    difference = first_difference(comm, samples)
    if difference:
        raise UsageError(
            f"the ranks' data differ: {difference}. Give every rank the whole set: the Trainer deals each batch "
            "out, so with a part on each rank most examples are not seen in an epoch"
        )
    decay, its_own = l2_strength(settings), getattr(own, "weight_decay", 0)
    if comm.rank == 0 and decay and its_own:
        warn(
            f"the weights decay twice: by {its_own} in {own!r}, and by the settings' weight_decay of {decay}, as an "
            "L2 term in the loss. Drop one of them"
        )
    require_several_values(trainer.model, settings, train)


def warn_of_schedule(settings: Settings, length: int, last_step: int) -> None:
    """The run will do what was asked, which is probably not what was meant."""
    if (settings.warmup_steps or 0) >= length > 0:
        warn(f"the run of {length} steps ends within its {settings.warmup_steps} --warmup-steps, below --lr")
    if settings.schedule in ENDING_SCHEDULES and last_step > length:
        rate = learning_rate(settings, last_step - 1, length)
        warn(
            f"the {settings.schedule} schedule ends at step {length}, so the {last_step - length} "
            f"steps after it have a rate of {rate:.3g}. --steps only says where to stop; "
            f"--train-steps {last_step} makes the schedule that long"
        )


def require_targets(examples: Examples, loss: Loss) -> None:
    if examples.count and not examples.has_targets and loss in (nn.cross_entropy, nn.nll):
        raise UsageError(f"{loss.__name__} needs labels, but got one array; give a pair (inputs, labels)")


def require_a_batch(settings: Settings, examples: int) -> None:
    if examples < (settings.batch_size if settings.drop_last else 1):
        raise UsageError(
            f"{examples} training examples do not fill one batch of {settings.batch_size}; "
            "lower --batch-size, or keep partial batches with --no-drop-last"
        )


def require_convergence(trainer: Training, evaluation: Record) -> None:
    """At the end of a run, so that one whose weights are of no use does not count as finished."""
    position, scale = trainer.engine.position, trainer.engine.loss_scale
    advice = "a lower --lr, --clip-norm, or a wider --precision"
    if position.step and position.step >= trainer.total_steps and not position.updates:
        cause = (
            f"no step updated the weights: in all {position.step}, the loss or its gradient was not finite"
        )
        if scale and scale.value > 1:
            advice = f"a --loss-scale below {scale.value:.3g}, or a wider --precision"
    elif trainer.test_examples.count:
        if math.isfinite(evaluation["loss"]):
            return
        cause = (
            "the last test loss is not finite: the run has diverged, or the test set holds NaN or infinity"
        )
    elif position.step and position.hopeless_steps >= min(2, position.step / 2):  # One may be a bad example.
        cause = f"the run has diverged: its last {position.hopeless_steps} step(s) were not finite"
    else:
        return
    raise RunError(f"{cause}. Try {advice}")


class MissedTarget(RunError):
    """The run has finished and is saved, but its best accuracy is below `target_accuracy`."""


def require_target(trainer: Training, summary: Record) -> Record:
    target, best = trainer.settings.target_accuracy, summary["test_accuracy"]
    if trainer.metrics["accuracy"].direction == "higher":  # Otherwise the last one counts.
        best = summary["best_test_accuracy"]
    if target is not None and not best >= (target / 100 if target > 1 else target):
        raise MissedTarget(f"the best accuracy, {best:.4f}, is below the target of {target:g}")
    return summary


def require_source_elsewhere(settings: Settings, out: Path) -> None:
    """A new run removes the folder's checkpoint at its first step, long before it has one of its own."""
    if settings.init_from and checkpoint_path(settings.init_from).resolve() == (out / CHECKPOINT).resolve():
        raise UsageError(
            f"--init-from names the run in {out}, whose weights a new run there would delete; give another --out"
        )
