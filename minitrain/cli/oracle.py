"""`minitrain oracle`: train a recipe here and in a real framework, and compare the two."""

import argparse
import importlib.util
import itertools
import signal
import sys
from dataclasses import replace
from pathlib import Path

from tabulate import tabulate

from minitrain.cli.common.outputs import claim_folder, folder_name, require_picture
from minitrain.compare.alignment import alignments
from minitrain.compare.curves import read_curve
from minitrain.compare.plot import save_plot
from minitrain.oracles.bounds import KINDS, Deviation, bound_for
from minitrain.oracles.cases import FRAMEWORKS, MESH_SETTINGS, PRECISIONS, Case
from minitrain.oracles.check import OUR_FOLDER, OracleCheck
from minitrain.parallel.schedules import SCHEDULES
from minitrain.recipes.catalogue import RECIPES
from minitrain.runs.folder_writer import new_folder
from minitrain.train.settings import CHOICES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("framework", choices=list(FRAMEWORKS), help="xla is torch-xla; torch is plain PyTorch with DDP")
    add(
        "--recipe", choices=list(RECIPES), help="default: the framework's own; mlp and gpt are in all of them"
    )
    add("--stage", choices=CHOICES["stage"], default="zero3", help="minitrain's ZeRO stage (default: zero3)")
    add("--ranks", type=int, metavar="N", help="minitrain's; the reference has 2 (default: T·P, at least 2)")
    add("--tp-size", type=int, default=1, metavar="T", help="minitrain's tensor-parallel ranks")
    add("--pp-size", type=int, default=1, metavar="P", help="minitrain's pipeline ranks")
    add("--pipeline", choices=list(SCHEDULES), default="1f1b", help="their schedule (default: 1f1b)")
    add("--slices", type=int, metavar="S", help="the pieces of a split weight (default: T)")
    add("--steps", type=int, metavar="S", help="default: 50, but 10 for a ResNet or below fp64")
    add(
        "--precision", choices=PRECISIONS, default="fp64", help="only fp64, the default, is judged throughout"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--recorded", action="store_true", help="use a recorded run; needs no framework")
    source.add_argument("--python", metavar="PATH", help="the interpreter that has the framework")
    add(
        "--out",
        type=folder_name,
        metavar="DIR",
        help="for both run folders (default: a new folder under runs/)",
    )
    add("--overwrite", action="store_true", help="replace the runs in --out")
    add("--plot", type=Path, metavar="FILE", help="default: curves.png in --out")


def run(args: argparse.Namespace) -> int:
    is_jax_fp16 = (args.framework, args.precision) == ("jax", "fp16")
    usual = "haiku-resnet" if is_jax_fp16 else next(iter(FRAMEWORKS[args.framework].scripts))
    case = Case(args.framework, args.recipe or usual, args.precision)
    options = ("stage", "ranks", "steps", "python", "recorded", *MESH_SETTINGS)
    check = OracleCheck(case, **{name: getattr(args, name) for name in options})
    if args.plot:
        require_picture("--plot", args.plot)
    out = claim_folder(args.out, args.overwrite) if args.out else new_folder(f"oracle-{case}")
    print(f"Training {case.recipe} for {check.steps} steps in {case.precision}...", file=sys.stderr)
    # An exception, unlike the default death, ends the ranks and the replicas on its way out.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        outcome = check.run(out)
    finally:
        signal.signal(signal.SIGTERM, previous)

    ours = f"{args.stage} on {check.ranks} rank{'s' * (check.ranks > 1)}"
    if args.tp_size * args.pp_size > 1:
        ours += f" (TP {args.tp_size}, PP {args.pp_size})"
    theirs = f"{'a recording of ' * args.recorded}{outcome.versions}"
    print(f"{case.recipe}, {case.precision}, {check.steps} steps: {ours} against {theirs}\n")
    print(_table(outcome.differences), end="\n\n")
    print(f"Run folders: {out / OUR_FOLDER} {out / case.framework}")
    if args.plot or importlib.util.find_spec("matplotlib"):
        reference = replace(read_curve(out / case.framework), name=case.framework)
        own = replace(read_curve(out / OUR_FOLDER), name="minitrain")
        plot = args.plot or out / "curves.png"
        bound = bound_for(case, "loss", check.steps)
        step_by_step = alignments(reference, own, None)[0]
        save_plot(plot, [step_by_step], bound, title=f"{case.recipe} in {case.precision}, {ours}")
        print(f"Plot: {plot}")
    else:
        print("There is no plot, since that needs matplotlib: pip install matplotlib")

    fault = outcome.first_fault
    if fault is None:
        print(f"PASS: minitrain agrees with {case.framework}")
        return 0
    what = f"{KINDS[fault.kind]}: {fault.name}" if fault.name else KINDS[fault.kind]
    print(f"FAIL: first at step {fault.step}, {what}, by {fault.error:.1e} (bound: {fault.bound:g})")
    if fault.kind == "inputs":
        print("The recording started from something else. Check live, or run `make record-oracles`.")
    elif (case.precision, fault.kind) == ("fp32", "gradients"):
        print("One ReLU input within rounding of zero can do this in fp32. The fp64 check will tell.")
    return 1


def _table(differences: list[Deviation]) -> str:
    """The worst of each kind: at each watched step for tensors, and over all steps for numbers."""
    rows = []
    for kind, title in KINDS.items():
        of_kind = [difference for difference in differences if difference.kind == kind]
        for _, grouped in itertools.groupby(of_kind, key=lambda d: (d.name and d.step, d.bound)):
            group = list(grouped)
            worst = max(group, key=lambda difference: difference.error)
            first, last = group[0].step, group[-1].step
            steps = f"{first}" if first == last else f"{first}-{last}"
            where = (worst.name or f"step {worst.step}") if len(group) > 1 and worst.error else ""
            bound, verdict = "", "not judged"
            if worst.bound is not None:
                bound, verdict = f"{worst.bound:g}", "FAIL" if worst.too_large else "ok"
            rows.append((title, steps, f"{worst.error:.1e}", where, bound, verdict))
    return tabulate(rows, ("what", "step", "relative error", "worst", "bound", ""), disable_numparse=True)
