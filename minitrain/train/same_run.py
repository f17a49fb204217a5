"""Whether a run folder or a checkpoint is of the training that a Trainer was built for."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from minitrain.errors import UsageError
from minitrain.runs.resume import require_same_training
from minitrain.train.batch_statistics import has_batch_statistics, leaves_one_alone
from minitrain.train.callbacks import Training
from minitrain.train.examples import Examples
from minitrain.train.settings import Settings, training_part_of

_SAMPLED = 128


def identity(trainer: Training) -> dict[str, Any]:
    """What a checkpoint holds so that `require_same_run` can tell."""
    return {"settings": trainer.settings.training_part(), **trainer.fingerprints()}


def fingerprints(trainer: Training) -> dict[str, Any]:
    """Collective: a hash of the data as rank 0 holds it, and hashes of some examples as the model gets them."""
    comm, train, test = trainer.engine.bookkeeping, trainer.train_examples, trainer.test_examples
    subset = {} if train.subset is None and test.subset is None else {"data_subset": "across classes"}
    if "data_fingerprint" in trainer.about:  # A recipe has hashed all that it read.
        return {"data_fingerprint": trainer.about["data_fingerprint"], **subset}
    with comm.without_deadline():
        # Every rank loads the sample, so that data sets with a seeded generator stay in step.
        sample = _sample("train", train, trainer.settings) | _sample("test", test, trainer.settings)
        whole = train.fingerprint() + test.fingerprint() if comm.rank == 0 else ""
        return dict(comm.all_gather_objects({"data_fingerprint": whole, "data_sample": sample, **subset})[0])


def _sample(split: str, examples: Examples, settings: Settings) -> dict[str, str]:
    """A map-style set may be huge, so only some examples count; and random, so only what two readings share."""
    places = np.unique(np.linspace(0, examples.count - 1, min(examples.count, _SAMPLED)).astype(np.int64))

    def read() -> dict[str, str]:
        digests = {f"{split}_inputs": hashlib.sha256(), f"{split}_targets": hashlib.sha256()}
        for place in places:
            for digest, array in zip(digests.values(), examples.load(place[None], settings), strict=False):
                if isinstance(array, np.ndarray) and not array.dtype.hasobject:
                    digest.update(array.tobytes())
        return {name: digest.hexdigest() for name, digest in digests.items()}

    first, second = read(), read()
    return {name: value for name, value in first.items() if second[name] == value}


def require_same_settings(trainer: Training, saved: dict[str, Any], source: Path) -> None:
    """Earlier versions stored settings that had no effect, and sizes that BatchNorm refuses. Those may differ."""
    kept = {name: value for name, value in training_part_of(saved).items() if name not in trainer.unused}
    size, examples = kept.get("micro_batch_size"), trainer.train_examples.count
    if size and has_batch_statistics(trainer.model) and leaves_one_alone(trainer.settings, examples, size):
        del kept["micro_batch_size"]
    require_same_training(kept, trainer.settings.training_part(), source)


def has_same_data(trainer: Training, saved: dict[str, Any]) -> bool:
    """As far as `saved` says: a bare Engine writes no fingerprint, and earlier versions no sample."""
    now = trainer.fingerprints()
    if "data_subset" in now and "data_fingerprint" in saved and "data_subset" not in saved:
        # Earlier versions took the first examples, whatever their classes, and such a run keeps them.
        trainer.train_examples.subset = trainer.test_examples.subset = None
        now.clear()
        now |= fingerprints(trainer)
    sample = now.get("data_sample", {})
    return saved.get("data_fingerprint", now["data_fingerprint"]) == now["data_fingerprint"] and all(
        sample.get(name, value) == value for name, value in saved.get("data_sample", {}).items()
    )


def require_same_run(trainer: Training, state: dict[str, Any], last_step: int | None, path: Path) -> None:
    """`state` is that of the checkpoint at `path`."""
    if "settings" in state:
        trainer.keep_defaults_of(state["settings"])
        require_same_settings(trainer, state["settings"], path)
    if not has_same_data(trainer, state):
        raise UsageError(f"{path} is from a run on other data")
    if last_step is not None and (step := state["position"]["step"]) > last_step:
        raise UsageError(
            f"the run in {path.parent} is at step {step}, past its end at step {last_step}; "
            f"give more --steps or {'--train-steps' if trainer.settings.train_steps else '--epochs'}"
        )
