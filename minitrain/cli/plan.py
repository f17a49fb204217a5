"""`minitrain plan`: memory, traffic and step time for any model size and number of ranks."""

import argparse
import json
import textwrap
from pathlib import Path

from minitrain.cli.common.outputs import require_picture
from minitrain.cli.plan_flags import add_arguments as add_arguments
from minitrain.cli.plan_flags import check_flags, settings_and_shape
from minitrain.cli.plan_gpus import plan_on_gpus
from minitrain.cli.plan_own_runs import plan_own_runs
from minitrain.plan import drawing
from minitrain.plan.rows import Row
from minitrain.plan.simulator import Timeline
from minitrain.plan.table import table
from minitrain.train.settings import Settings

_MESHES_SHOWN = 8


def run(args: argparse.Namespace) -> int:
    given = {name: value for name, value in vars(args).items() if value is not None and value is not False}
    check_flags(given)
    if args.timeline:
        require_picture("--timeline", Path(args.timeline))
    settings, shape = settings_and_shape(given)
    plan = plan_on_gpus(args, settings, shape) if args.gpu and shape else plan_own_runs(args, settings, shape)
    timeline = None if args.timeline is None else plan.timeline()
    if args.json:
        print(json.dumps([row for group in plan.groups for row in group], indent=2))
    else:
        shown = [_best(group) for group in plan.groups] if args.meshes else plan.groups
        print(f"{plan.title}. For each rank:\n\n{table(shown, args.meshes)}\n")
        notes = (_about_the_ranking(plan.groups, settings) if args.meshes else []) + plan.notes
        print("\n".join(textwrap.fill(note, 110) for note in notes))
    if timeline:
        _draw(timeline, plan.groups[0][0], args)
    return 0


def _best(ranked: list[Row]) -> list[Row]:
    """On GPUs many ZeRO stages tie, so each mesh stands once."""
    rows = [row for row in ranked if row.get("fits", True)] or ranked
    if "mfu" in rows[0]:
        firsts = {str(row["mesh"]): row for row in reversed(rows)}
        rows = [row for row in rows if firsts[str(row["mesh"])] is row]
    return rows[:_MESHES_SHOWN]


def _about_the_ranking(groups: list[list[Row]], settings: Settings) -> list[str]:
    notes = []
    for group in groups:
        ranks, fitting = group[0]["ranks"], sum(row.get("fits", True) for row in group)
        if "fits" in group[0] and fitting:
            notes.append(f"On {ranks:,} rank(s), {fitting} of {len(group)} meshes and ZeRO stages fit.")
        elif not fitting:
            advice = "more ranks" if settings.recompute else "--recompute, or more ranks"
            notes.append(f"On {ranks:,} rank(s) nothing fits; those shown come closest. Try {advice}.")
    is_timed = "step_seconds" in groups[0][0]
    order = "the shortest step" if is_timed else "the least traffic; give --bandwidth to rank by time"
    return [*notes, f"The best come first, by {order}. --json lists all."]


def _draw(timeline: Timeline, row: Row, args: argparse.Namespace) -> None:
    title = f"{row['schedule']} on {len(timeline.passes)} pipeline rank(s): {timeline.idle_share:.1%} idle"
    if args.timeline:
        unit = "seconds" if "step_seconds" in row else "time (1 is a micro-batch through the whole model)"
        drawing.save_picture(timeline, Path(args.timeline), title, unit)
        print("" if args.json else f"Timeline: {args.timeline}\n", end="")
    else:
        print(f"\n{title}\n{drawing.as_text(timeline)}\n{drawing.KEY}")
