"""`[mpirun -n N] minitrain predict RUN --data …`: one CSV row an example, in input order."""

import argparse
import csv
import io
import shlex
import sys
from pathlib import Path

import numpy as np

from minitrain import data
from minitrain.cli.common.outputs import claim_file
from minitrain.cli.common.ranks import run_on_ranks
from minitrain.comm import Communicator
from minitrain.comm.shared_errors import on_each_rank, on_first_rank
from minitrain.data.subset import across_classes
from minitrain.errors import UsageError
from minitrain.files import write_text
from minitrain.nn.arrays import Array
from minitrain.nn.losses import log_softmax
from minitrain.recipes.assembly import recipe_config, trained_model
from minitrain.recipes.blueprint import TEXT_RECIPES
from minitrain.recipes.images import load_data
from minitrain.runs.divergence import warn_if_diverged
from minitrain.spreadsheet import as_text
from minitrain.train.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument("--data", help="a name or path, labelled or not (default: the run's test set)")
    parser.add_argument("--out", "--to", type=Path, metavar="FILE", help="default: standard output")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")


def run(args: argparse.Namespace) -> int:
    return run_on_ranks(lambda comm: _predict(args, comm))


def _predict(args: argparse.Namespace, comm: Communicator) -> int:
    config = recipe_config(args.run, comm)
    if config["recipe"] in TEXT_RECIPES:
        command = f"minitrain sample {shlex.quote(str(args.run))} --prompt TEXT"
        raise UsageError(
            f"{args.run} holds a language model, which has no classes to predict. Run: {command}"
        )
    if args.out:
        on_first_rank(comm, lambda: claim_file(args.out, args.overwrite))
    settings, warning = Settings.from_config(config), ""
    if args.data is None:
        own = load_data(settings, comm)
        test = own.test.first(settings.test_samples)
        if "data_subset" in config and (places := across_classes(own.test.labels, len(test))) is not None:
            test = data.Dataset(own.test.images[places], own.test.labels[places])
        inputs = data.Inputs(test.images, test.labels, None, own.class_names, own.description)
        if own.fingerprint != config.get("data_fingerprint", own.fingerprint):
            warning = "the data is not what the run was trained and tested on"
    else:
        bits = config.get("image_bits", 16)  # A run that does not say used the full range.
        with comm.without_deadline():
            inputs = on_each_rank(
                comm, lambda: data.load_inputs(args.data, image_size=settings.image_size, bits=bits)
            )
        if (inputs.images.min() < -0.001) != config.get("standardised", False):
            warning = "of these images and the training set, only one is standardised (has negative pixels)"
    if (found := list(inputs.images.shape[1:])) != config["image_shape"]:
        raise UsageError(f"the model takes images of shape {config['image_shape']}, but these are {found}")
    trainer = trained_model(args.run, config, comm)
    on_first_rank(comm, lambda: warn_if_diverged(args.run))
    outputs = trainer.predict(inputs.images)
    on_first_rank(comm, lambda: _require_finite(outputs, args.run))

    def write() -> None:
        print(
            f"Data: {inputs.description}\nWeights: after step {trainer.engine.position.step}", file=sys.stderr
        )
        if warning:
            print(f"minitrain: warning: {warning}", file=sys.stderr)
        table = _table(outputs, inputs, config["class_names"])
        if args.out:
            write_text(args.out, table)
            print(f"Wrote {len(outputs):,} predictions to {args.out}")
        else:
            print(table, end="", flush=True)

    on_first_rank(comm, write)
    return 0


def _require_finite(outputs: Array, run: Path) -> None:
    """The largest of several NaNs would come out as the first class."""
    if len(failed := np.flatnonzero(~np.isfinite(outputs).all(axis=1))):
        raise UsageError(
            f"the model of {run} gives outputs that are not finite for {len(failed):,} of {len(outputs):,} examples, "
            f"first at index {failed[0]}. Its training diverged, or those pixels are far out of range"
        )


def _table(outputs: Array, inputs: data.Inputs, class_names: list[str]) -> str:
    columns: dict[str, list[object]] = {"index": list(range(len(outputs)))}
    if inputs.names is not None:
        columns["file"] = [as_text(name) for name in inputs.names]
    columns["prediction"] = [as_text(class_names[best]) for best in outputs.argmax(axis=1)]
    columns["probability"] = [f"{p:.6f}" for p in np.exp(log_softmax(outputs).max(axis=1))]
    if inputs.labels is not None and inputs.class_names is not None:
        columns["label"] = [as_text(inputs.class_names[label]) for label in inputs.labels]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([columns, *zip(*columns.values(), strict=True)])
    return text.getvalue()
