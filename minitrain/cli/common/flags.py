"""The training flags. One that is not given is absent from the result, so a recipe's default can stand."""

import argparse
import os
from collections.abc import Collection
from typing import Any

from minitrain.cli.common.quantities import byte_count, whole_numbers
from minitrain.data.text.token_files import TOKEN_TYPES
from minitrain.parallel.schedules import SCHEDULES
from minitrain.recipes.catalogue import RECIPES
from minitrain.train.settings import CHOICES


def _ema_decay(text: str) -> float:
    """Some frameworks give the decay and others the step, which is 1 − decay; no useful value could be both."""
    value = float(text)
    return 1 - value if 0 < value < 0.5 else value


def _schedule(text: str) -> str:
    """A file by its full path, so that the run can be resumed from any folder."""
    if text not in SCHEDULES and not os.path.isfile(text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither one of {', '.join(SCHEDULES)} nor a file")
    return text if text in SCHEDULES else os.path.abspath(text)


def add_training_flags(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    switch = {"action": argparse.BooleanOptionalAction}

    def add(names: str, text: str, **options: Any) -> None:
        if only is None or names.split()[0] in only:
            group.add_argument(*names.split(), help=text, default=argparse.SUPPRESS, **options)

    group = parser.add_argument_group("what to train")
    add("--recipe", "sets the defaults of all other flags (default: mlp)", choices=list(RECIPES))
    add("--data", "a path, or a name from `minitrain data list`: mnist, cifar10, opticks, shakespeare, …")
    add("--test-data", "the test set, where --data does not hold it", metavar="PATH")
    add("--image-size", "resize images to N × N as they are read", type=int, metavar="N")
    add("--pack", "put several rows of a .jsonl file into one window", **switch)
    add("--token-type", "of a token file without a header (default: uint16)", choices=TOKEN_TYPES)
    add("--hidden", "the MLP's widths", type=whole_numbers, metavar="256,256")
    add("--arch", "the ResNet's depth: 20, 32, 44, 56, 110 or 1202", metavar="resnet20")
    add("--layers", "a language model's blocks", type=int)
    add("--heads", "its attention heads", type=int)
    add("--kv-heads", "a Llama's key-value heads (default: --heads)", type=int)
    add("--width", "its features", type=int)
    add("--ffn-width", "the features inside a Llama's MLP (default: about 8/3 of --width)", type=int)
    add("--experts", "so many MLPs in each of a Llama's blocks, with a router", type=int, metavar="E")
    add("--active-experts", "the experts that each token goes through (default: 2)", type=int, metavar="k")
    add("--context", "its window, in tokens", type=int)
    add("--dropout", "the share of hidden activations to drop", type=float, metavar="RATE")
    add(
        "--train-samples --num_train_samples", "use only so many, from all classes", type=int, metavar="COUNT"
    )
    add("--test-samples --num_test_samples", "use only so many, from all classes", type=int, metavar="COUNT")
    add(
        "--init-from",
        "starting weights: a run folder, an export, a GPT-2 or Llama folder, or hf:NAME",
        metavar="SOURCE",
    )
    add("--lora-rank", "freeze the model, and train LoRA adapters of this rank", type=int, metavar="R")
    add("--seed", "keys the weights, the order, augmentation and dropout", type=int)
    add("--no-shuffle", "take examples in file order", action="store_false", dest="shuffle")

    group = parser.add_argument_group("length and batches")
    add("--epochs --num_epoch", "also the length of the schedule", type=int, metavar="E")
    add(
        "--train-steps", "the length of the run and its schedule, in place of --epochs", type=int, metavar="S"
    )
    add("--steps", "stop after S steps in all", type=int, metavar="S")
    add("--batch-size --batch_size", "the global batch, over all ranks", type=int, metavar="B")
    add("--per-rank-batch-size", "set B to this times the data-parallel size", type=int, metavar="b")
    add(
        "--micro-batch-size",
        "examples in one forward pass (default: a replica's share of B; in a pipeline without BatchNorm, that over 4P)",
        type=int,
        metavar="M",
    )
    add("--eval-batch-size", "examples in one pass of an evaluation (default: 100)", type=int, metavar="M")
    add("--drop-last", "skip an epoch's last, partial batch", **switch)

    group = parser.add_argument_group("optimisation")
    add("--optimizer", "adam-uncorrected has no bias correction", choices=CHOICES["optimizer"])
    add("--lr --init_lr", "the learning rate, or the schedule's peak", type=float)
    add("--momentum", "for sgd, nesterov and muon, which takes 0.95 in place of 0", type=float)
    add("--beta1", "the decay of Adam's mean gradient", type=float)
    add("--beta2", "the decay of Adam's mean square", type=float)
    add(
        "--weight-decay",
        "decoupled for adamw and muon, else an L2 term; never on norms, nor on a GPT's biases",
        type=float,
        metavar="WD",
    )
    add("--schedule", "how the rate changes", choices=CHOICES["schedule"])
    add("--warmup-steps", "raise the rate in a line first", type=int, metavar="S")
    add("--min-lr", "the rate that the schedule falls to", type=float, metavar="LR")
    add("--lr-decay-every", "steps between the step schedule's factors of 0.9", type=int, metavar="S")
    add("--clip-norm", "the largest global gradient norm", type=float, metavar="NORM")
    add("--ema", "average the weights: a decay (0.999) or a step (0.001)", type=_ema_decay, metavar="DECAY")
    add("--precision", "fp16 and bf16 keep fp32 master weights", choices=CHOICES["precision"])
    add(
        "--loss-scale", "where the dynamic scale starts, or 0 for none (fp16: 32768)", type=float, metavar="X"
    )

    group = parser.add_argument_group("distribution")
    add("--exact", "the same bits on any number of ranks; needs --micro-batch-size", action="store_true")
    add("--tp-size --mp_size", "ranks that split each layer: tensor parallelism", type=int, metavar="T")
    add("--pp-size", "ranks that hold consecutive layers: pipeline parallelism", type=int, metavar="P")
    add(
        "--pipeline",
        f"{', '.join(SCHEDULES)}, or a file with a schedule (default: 1f1b)",
        type=_schedule,
        metavar="SCHEDULE",
    )
    add("--virtual-stages", "pipeline stages per rank (default: 2 if interleaved)", type=int, metavar="V")
    add("--cp-size", "ranks that split each window of tokens: context parallelism", type=int, metavar="C")
    add("--ep-size", "replicas that share out the experts: expert parallelism", type=int, metavar="X")
    add("--context-blocks", "the blocks of a window; they fix the bits (default: C)", type=int, metavar="K")
    add(
        "--slices",
        "how many pieces a split weight has, which fixes the bits (default: T)",
        type=int,
        metavar="S",
    )
    add("--collectives", "whose algorithms to use (default: ordered)", choices=CHOICES["collectives"])
    add("--bucket-size", "group small layers into units up to this size", type=byte_count, metavar="512KiB")
    add("--recompute", "recompute activations in backward instead of keeping them", **switch)
    add("--overlap", "communicate while computing", **switch)
    add("--timeout", "how long to wait for a rank (default: 300)", type=float, metavar="SECONDS")
    add("--dp_size", "refuse to run unless this is the data-parallel size, N/(T·P·C)", type=int, metavar="N")

    group = parser.add_argument_group("the run folder")
    add("--out", "default: a new folder under runs/", metavar="DIR")
    add("--overwrite", "replace the run in --out", action="store_true")
    add("--resume", "go on with the run in DIR, at any ZeRO stage and on any number of ranks", metavar="DIR")
    add("--checkpoint-every", "besides at each epoch's end", type=int, metavar="S")
    add("--evaluate-every", "in place of at each epoch's end", type=int, metavar="S")
    add("--log-every", "steps between printed lines (default: 100)", type=int, metavar="S")
    add("--trace", "record three steps in trace.json, for Perfetto and `minitrain report`", **switch)
    add(
        "--record",
        "keep fingerprints of S steps, for `minitrain compare` and `report`",
        type=int,
        metavar="S",
    )
    add("--tensorboard", "write scalars for TensorBoard", **switch)
    add(
        "--target-accuracy", "exit with status 21 if the best evaluation is below it", type=float, metavar="A"
    )
