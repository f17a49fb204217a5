"""What the Trainer refuses or warns of, kept out of the way of the step."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.comm.shared_errors import on_first_rank
from minitrain.engine.guards.ranks import first_difference, require_agreement
from minitrain.errors import UsageError, warn
from minitrain.nn.losses import Loss
from minitrain.optim import Optimizer
from minitrain.runs.folder import CHECKPOINT, checkpoint_path
from minitrain.runs.resume import require_same_training
from minitrain.train.examples import Examples
from minitrain.train.settings import Settings, training_part_of

_MAY_DIFFER_BY_RANK = ("data", "test_data", "init_from", "timeout", "log_every", "tensorboard")
_SAMPLED = 64  # Examples that the ranks compare.


def check_start(
    settings: Settings, train: Examples, test: Examples, loss: Loss, own: Optimizer | None, comm: Communicator
) -> None:
    comm = comm.with_own_counters()
    require_targets(train, loss)
    facts = {name: value for name, value in asdict(settings).items() if name not in _MAY_DIFFER_BY_RANK}
    require_agreement(comm, facts, "Every rank must build the same Trainer")
    samples: dict[str, object] = {}
    for name, examples in {"training": train, "test": test}.items():
        samples[f"the number of {name} examples"] = examples.count
        samples[f"a hash of the {name} examples"] = examples.fingerprint(examples.count // _SAMPLED + 1)[:8]
    difference = first_difference(comm, samples)
    if comm.rank == 0 and difference:
        warn(
            f"the ranks' data differ: {difference}. Give every rank the whole set: the Trainer deals each batch "
            "out, so with a part on each rank most examples are not seen in an epoch"
        )
    if comm.rank == 0 and own is not None:
        _check_decay(settings, own)


def _check_decay(settings: Settings, own: Optimizer) -> None:
    decay, its_own = settings.weight_decay, getattr(own, "weight_decay", 0)
    if decay and settings.optimizer == "adamw" and its_own != decay:
        applies = f"only its own weight decay of {its_own} applies" if its_own else "no weight decay applies"
        warn(f"{own!r} takes the place of the settings' adamw, so {applies}, not their {decay}")
    elif decay and settings.optimizer != "adamw" and its_own:
        warn(
            f"the weights decay twice: by {its_own} in {own!r}, and by the settings' weight_decay of {decay}, as an "
            "L2 term in the loss. Drop one of them"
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


def data_fingerprint(train: Examples, test: Examples, comm: Communicator) -> str:
    with comm.without_deadline():
        return on_first_rank(comm, lambda: train.fingerprint() + test.fingerprint())


def require_same_run(
    state: dict[str, Any], settings: Settings, fingerprint: str, last_step: int | None, path: Path
) -> None:
    """Whether a checkpoint's `state` is of this training. One that a bare Engine wrote cannot say."""
    if "settings" in state:
        require_same_training(training_part_of(state["settings"]), settings.training_part(), path)
    if state.get("data_fingerprint", fingerprint) != fingerprint:
        raise UsageError(f"{path} is from a run on other data")
    if last_step is not None and (step := state["position"]["step"]) > last_step:
        raise UsageError(
            f"the run in {path.parent} is at step {step}, past its end at step {last_step}; "
            f"give more --steps or {'--train-steps' if settings.train_steps else '--epochs'}"
        )


def require_source_elsewhere(settings: Settings, out: Path) -> None:
    """A new run removes the folder's checkpoint at its first step, long before it has one of its own."""
    if settings.init_from and checkpoint_path(settings.init_from).resolve() == (out / CHECKPOINT).resolve():
        raise UsageError(
            f"--init-from names the run in {out}, whose weights a new run there would delete; give another --out"
        )
