"""Whether a run's weights are worth using. Whoever hands them on asks here first."""

from contextlib import closing
from pathlib import Path

import numpy as np

from minitrain.errors import warn
from minitrain.runs.checkpoint_file import CheckpointReader
from minitrain.runs.folder import checkpoint_path


def warn_if_diverged(run: Path) -> None:
    """Weights that are not finite are never saved, but older checkpoints can hold them."""
    with closing(CheckpointReader(checkpoint_path(run))) as reader:
        step, updates = (reader.state["position"][key] for key in ("step", "updates"))
        if step and not updates:
            warn(f"all {step} steps of {run} were skipped, so its weights are those that it started with")
        for key in reader.names():
            if not key.startswith("optimizer/") and not np.isfinite(reader.read(key)).all():
                warn(f"{key} in {run} is not finite: the run diverged, and its weights are of no use")
                return
