"""One HTML page about some runs. It holds its own pictures and styles, and no script."""

import json
import math
import os
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

import jinja2

from minitrain import __version__
from minitrain.check.run_folders import recorded_difference
from minitrain.errors import import_extra, printable
from minitrain.meter import formulas
from minitrain.meter.meter import KINDS, MODEL_STATE
from minitrain.report import parting
from minitrain.report.mesh_spans import activities, bubble_share
from minitrain.report.stored_run import StoredRun, number
from minitrain.report.traced_step import COLLECTIVES

MARK = '<meta name="generator" content="minitrain report">'  # Tells an old report from a user's own file.
_WIDEST_SHARED_SCALE, _MOST_MIXTURES_DRAWN = 10, 8
_FURTHER_GROUPS = "context", "experts", "expert_replicas"  # Only the runs that use them name them.


def render(runs: Sequence[StoredRun]) -> str:
    import_extra("matplotlib", "the report")
    from minitrain.report import charts

    traced = [run.traced for run in runs if run.traced]
    most_bytes = _shared_scale([step.most_bytes for step in traced])
    longest = _shared_scale([step.duration for step in traced])
    entries = []
    for index, (run, name) in enumerate(zip(runs, _names(runs), strict=True)):
        entry: dict[str, Any] = {"run": run, "name": name, "colour": charts.run_colour(index)}
        entry["loads"] = {
            mixture: charts.as_data_url(partial(charts.draw_load, load=load), 3.0, 2.2)
            for mixture, load in islice(run.expert_loads.items(), _MOST_MIXTURES_DRAWN)
        }
        if step := run.traced:
            memory = partial(charts.draw_memory, step=step, most_bytes=most_bytes or step.most_bytes)
            timeline = partial(charts.draw_timeline, step=step, milliseconds=longest or step.duration)
            height = 0.55 + 0.22 * min(step.ranks, charts.MOST_RANKS_DRAWN)
            entry["memory"] = charts.as_data_url(memory, 3.0 if len(runs) > 2 else 4.2, 2.8)
            entry["wide_timeline"] = charts.as_data_url(timeline, 11.5, height)
            entry["narrow_timeline"] = charts.as_data_url(timeline, 4.0, height)
            if run.layout and run.layout.pipeline > 1 and run.costs:
                entry["bubble"] = bubble_share(step)
                entry["ideal_bubble"] = formulas.ideal_bubble(
                    str(run.config.get("pipeline")),
                    run.layout.pipeline,
                    len(run.layout.stages) // run.layout.pipeline,
                    max(run.costs.rounds, 1),
                )
        entries.append(entry)

    costs = [run.costs for run in runs if run.costs]
    any_mesh = any(run.layout and run.layout.is_mesh for run in runs)
    used_groups = {name for cost in costs for name in cost.sent_by_group}
    on_a_mesh = ["all_to_all", "send_receive"] if any_mesh else []
    hashes = Counter(run.weights_hash for run in runs if run.weights_hash)
    metrics = list(dict.fromkeys(name for run in runs for name in run.metrics))
    page = _template().render(
        mark=MARK,
        version=__version__,
        entries=entries,
        metrics=metrics,
        curves={
            name: charts.as_data_url(partial(charts.draw_curves, runs=runs, name=name), 4.2, 2.5)
            for name in ("loss", *metrics)
        },
        all_equal=len(runs) > 1 and list(hashes.values()) == [len(runs)],
        partings=[
            (entry["name"], difference, parting.spread_by_layer(difference.findings))
            for entry in entries[1:]
            if (difference := recorded_difference(runs[0].folder, entry["run"].folder))
        ],
        parting_columns=parting.COLUMNS,
        any_mesh=any_mesh,
        groups=("data", "pipeline", "tensor", *(name for name in _FURTHER_GROUPS if name in used_groups)),
        any_costs=bool(costs),
        any_traced=bool(traced),
        shared_memory_scale=bool(most_bytes) and len(traced) > 1,
        shared_time_scale=bool(longest) and len(traced) > 1,
        most_memory=max((sum(cost.memory.get(kind, 0) for kind in KINDS) for cost in costs), default=0) or 1,
        most_sent=max((sum(cost.sent_by_group.values()) for cost in costs), default=0) or 1,
        settings=_settings(runs),
        colours=charts.COLOURS,
        labels=charts.LABELS,
        most_ranks_drawn=charts.MOST_RANKS_DRAWN,
        kinds=KINDS,
        model_state=MODEL_STATE,
        collectives=(*COLLECTIVES, *on_a_mesh, *["shift"] * ("context" in used_groups)),
        activities=activities(run.layout for run in runs),
    )
    return page.encode(errors="backslashreplace").decode()  # A file's name need not be valid Unicode.


def figure(value: object, form: str = ",.0f", scale: float = 1) -> str:
    """A number for a table, or a dash where a run has none."""
    return "–" if math.isnan(finite := number(value)) else format(finite / scale, form)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("minitrain.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "mb": partial(figure, form=",.2f", scale=1e6)}
    return environment.get_template("report.html")


def _shared_scale(limits: list[float]) -> float | None:
    """One axis for all runs makes them comparable, unless it would flatten the smallest to nothing."""
    return max(limits) if limits and max(limits) <= _WIDEST_SHARED_SCALE * min(limits) else None


def _names(runs: Sequence[StoredRun]) -> list[str]:
    """Each folder's path below the folder that holds them all, with control characters spelled out."""
    paths = [os.path.abspath(run.folder) for run in runs]
    parent = os.path.commonpath([os.path.dirname(path) for path in paths])
    names = [os.path.relpath(path, parent) for path in paths]
    return list(map(printable, names))


def _settings(runs: Sequence[StoredRun]) -> dict[str, list[str | None]]:
    """Every entry of config.json, as text for each run that has it."""

    def text(value: object) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    names = dict.fromkeys(name for run in runs for name in run.config)
    return {name: [text(run.config[name]) if name in run.config else None for run in runs] for name in names}
