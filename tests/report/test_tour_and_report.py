"""One real tour, which the report's tests then read, whole and with parts taken away."""

import base64
import contextlib
import io
import json
import os
import shutil
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from minitrain.cli import tour
from minitrain.cli.main import main
from minitrain.meter.meter import KINDS
from minitrain.report import charts
from minitrain.report.stored_run import read_run
from minitrain.report.traced_step import COLLECTIVES, COMPUTE
from tests.report.pages import Page

STAGES = ["ddp", "zero1", "zero2", "zero3"]
PARAMETERS = 785 * 512 + 7 * 513 * 512 + 513 * 10


@pytest.fixture(scope="module")
def toured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tour")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["tour", "--ranks", "2", "--steps", "3", "--out", str(folder)]) == 0
    return folder, printed.getvalue()


@pytest.fixture
def copy_run(toured):
    def copy(name, stage="zero3", **changes):
        """`changes` are by file: a function of its JSON, or None to delete it."""
        shutil.copytree(toured[0] / stage, name, ignore=shutil.ignore_patterns("*.h5"))
        for stem, change in changes.items():
            (path,) = Path(name).glob(f"{stem}.*")
            if change is None:
                path.unlink()
            else:
                path.write_text(json.dumps(change(json.loads(path.read_text()))))
        return name

    return copy


@pytest.fixture
def replayed(toured, monkeypatch):
    """Further tours reuse the first one's runs, and find no matplotlib."""
    runs = {stage: read_run(toured[0] / stage) for stage in STAGES}
    monkeypatch.setattr(tour, "_train", lambda tour, stop, out: runs[stop.name])
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    return runs


def test_the_tour_prints_memory_traffic_and_one_hash(toured):
    folder, printed = toured
    rows = [line.split() for line in printed.splitlines() if line.split()[:1] in [[s] for s in STAGES]]
    assert [row[0] for row in rows] == STAGES
    state, formula, peak, sent, milliseconds = np.array([row[1:6] for row in rows], float).T
    assert state == pytest.approx(np.array([16, 12, 10, 8]) * PARAMETERS / 1e6, abs=0.01)
    assert formula == pytest.approx(state, abs=0.01)
    assert sent == pytest.approx(np.array([4, 4, 4, 6]) * PARAMETERS / 1e6, abs=0.01)
    assert all(np.diff(peak) < 0) and all(peak > state) and all(milliseconds > 0)
    digest = json.loads((folder / "ddp/summary.json").read_text())["weights_sha256"]
    assert {row[-1] for row in rows} == {digest[:10]}
    assert "same weights" in printed and f"Report: {folder / 'report.html'}" in printed
    with Image.open(folder / "tour.png") as picture:
        colours = {f"#{r:02x}{g:02x}{b:02x}" for _, (r, g, b) in picture.convert("RGB").getcolors(1 << 20)}
    assert colours >= {charts.COLOURS[name] for name in (*KINDS, *COMPUTE, *COLLECTIVES)}


def test_without_matplotlib_the_tour_still_prints_its_table(replayed, toured, capsys):
    assert main(["tour", "--out", "bare"]) == 0
    out = capsys.readouterr().out
    assert out.count(replayed["ddp"].weights_hash[:10]) == 4 and "pip install matplotlib" in out
    assert main(["report", str(toured[0]), "--out", "page.html"]) == 2
    assert "pip install matplotlib" in capsys.readouterr().err and not Path("page.html").exists()


def test_a_tour_whose_stages_disagree_fails(replayed, capsys):
    run = replayed["zero2"]
    replayed["zero2"] = replace(run, summary=run.summary | {"weights_sha256": "0" * 64})
    assert main(["tour"]) == 1
    out, err = capsys.readouterr()
    assert "different weights" in err and "same weights" not in out


@pytest.mark.parametrize(
    "flags",
    [
        "--ranks 0",
        "--steps 0",
        "--hidden 5,0",
        "--out .",
        "--out report.html",
        "--recipe gpt --hidden 5",
        "--recipe gpt --ranks 1",
    ],
)
def test_the_tour_refuses_before_it_writes(flags):
    Path("report.html").write_text("mine")
    assert main(["tour", *flags.split()]) == 2
    assert os.listdir() == ["report.html"] and Path("report.html").read_text() == "mine"


def test_the_report_sets_measurements_beside_formulas(toured):
    page = Page(toured[0] / "report.html")

    def megabytes(factor):
        return f"{factor * PARAMETERS / 1e6:.2f}"

    def rows(label):
        return [row[1:] for row in page.rows if row[:1] == [label]]

    assert rows("model state") == [[megabytes(factor)] * 2 for factor in (16, 12, 10, 8)]
    assert rows("a full step") == rows("formula") == [[megabytes(factor)] for factor in (4, 4, 4, 6)]
    assert [(row[0], row[2]) for row in rows("all-gather")] == [("9", megabytes(2))] * 2 + [
        ("18", megabytes(4))
    ]
    assert rows("stage") == [STAGES]
    assert "All 4 runs ended with the same weights" in page.text


def test_the_report_is_self_contained(toured):
    page = Page(toured[0] / "report.html")
    links = [a[name] for _, a in page.tags for name in ("src", "srcset", "href") if name in a]
    assert len(links) == 2 + 3 * 4 and "url(" not in page.text and "script" not in dict(page.tags)
    for link in links:
        kind, _, content = link.partition(",")
        assert kind == "data:image/svg+xml;base64"
        assert ElementTree.fromstring(base64.b64decode(content)).tag.endswith("svg")


def test_the_charted_step_has_the_sawtooth_and_the_true_peak(toured):
    for stage in STAGES:
        run = read_run(toured[0] / stage)
        moments = run.traced.moments
        forward = moments[: [moment.activity for moment in moments].index("backward")]
        freed = sum(a.live["transient"] > 0 == b.live["transient"] for a, b in pairwise(forward))
        assert freed == (run.config["units"] if stage == "zero3" else 0)
        assert max(m.total - m.live["activations"] for m in moments) == run.costs.memory["peak"]
        assert all(0 <= s.start <= s.start + s.duration <= run.traced.duration for s in run.traced.spans)
        assert sorted(span.rank for span in run.traced.spans if span.activity == "update") == [0, 1]


def test_runs_that_lack_something_say_so(copy_run):
    copy_run("all/unfinished", summary=None)
    # Its trace is an earlier job's.
    copy_run("all/untraced", config=lambda config: config | {"trace": False})
    copy_run("all/stepless", trace=lambda trace: {"traceEvents": trace["traceEvents"][:1]})
    copy_run("all/foreign", config=lambda _: {}, summary=lambda _: {"steps": 3}, trace=None, evaluations=None)
    Path("all/unfinished/metrics.jsonl").write_text(
        '{"step": 1, "loss": null, "skipped": true}\n{"step": 2, "lo'
    )
    assert main(["report", "all"]) == 0
    page = Page("all/report.html")
    assert len(page.images()) == 2 and "same weights" not in page.text
    for note in ("Not finished", "Not traced", "No step has been traced", "no memory or traffic figures"):
        assert note in page.text
    assert ["foreign", "–", "–", "–", "3", *["–"] * 7] in page.rows


def with_metrics(folder, **values):
    """As if every step and evaluation of the run had measured these."""
    config = Path(folder, "config.json")
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"metrics": dict.fromkeys(values, "lower")})
    )
    for path in Path(folder).glob("*.jsonl"):
        records = [json.loads(line) | values for line in path.read_text().splitlines()]
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def report_of(*folders):
    """The metrics' columns of the overview, and the charts' descriptions."""
    assert main(["report", *folders, "--out", "page.html"]) == 0
    page = Page("page.html")
    columns = [row[5:-6] for row in page.rows[: 1 + len(folders)]]
    return columns, [attributes["alt"] for tag, attributes in page.tags if tag == "img"]


def test_metrics_go_by_their_names_and_an_empty_one_is_left_out(copy_run):
    name = '<b>"MAE" $\\frac$'
    with_metrics(copy_run("own", trace=None), accuracy=None, unused=None, tiny=1.25e-7, **{name: 2.5})
    columns, drawn = report_of("own")
    assert columns == [["test tiny", f"test {name}"], ["1.2500e-07", "2.5000"]]
    assert drawn == [f"The {curve} at each step" for curve in ("loss", "tiny", name)]


def test_runs_with_different_metrics_share_a_page(copy_run):
    with_metrics(copy_run("own", trace=None), accuracy=None, mae=0.25)
    with_metrics(copy_run("older", trace=None), accuracy=0.5)
    config = json.loads(Path("older/config.json").read_text())
    del config["metrics"]
    Path("older/config.json").write_text(json.dumps(config))
    columns, drawn = report_of("older", "own")
    assert columns == [["test accuracy", "test mae"], ["0.5000", "–"], ["–", "0.25000"]]
    assert len(drawn) == 3


def test_a_setting_that_one_run_lacks_is_not_in_common(copy_run):
    runs = copy_run("one"), copy_run("other", config=lambda config: config | {"only_here": 1})
    assert main(["report", *runs, "--out", "page.html"]) == 0
    differing, _, common = Path("page.html").read_text().partition("Settings in common")
    assert "only_here" in differing and "only_here" not in common and "batch_size" in common


def test_a_long_curve_is_averaged_around_its_gaps():
    losses = np.where(np.arange(2000) % 2, 3.0, np.nan)
    losses[400:800] = np.nan
    _, drawn = charts._thinned(list(enumerate(losses, start=1)))
    np.testing.assert_array_equal(drawn, [3.0] * 100 + [np.nan] * 100 + [3.0] * 300)


def test_names_stay_text(copy_run):
    markup = '"><script>alert(1)<img src=x onerror=alert(1)> {{7*7}} $\\frac$ 数据'
    name = copy_run(
        markup + "\n\u202e",
        config=lambda config: config | {"stage": "<b>", markup: markup, "data": "\udcff"},
        summary=lambda summary: summary | {"weights_sha256": markup},
    )
    assert main(["report", name, "--out", "page.html"]) == 0
    page = Page("page.html")
    assert markup + "\\n\\u202e" in page.text and [markup, markup] in page.rows and "\u202e" not in page.text
    assert not {"script", "b"} & dict(page.tags).keys()
    assert all(source.startswith("data:") for source in page.images())
    assert not any("onerror" in attributes for _, attributes in page.tags)


def test_only_a_report_is_replaced(copy_run, capsys):
    folders = [copy_run(f"{parent}/run", trace=None) for parent in "ab"]
    Path("report.html").write_text("mine")
    assert main(["report", *folders]) == 2
    assert "--overwrite" in capsys.readouterr().err and Path("report.html").read_text() == "mine"
    assert main(["report", *folders, "--out", "a"]) == 2
    assert main(["report", folders[0], "--out", "report.html", "--overwrite"]) == 0
    assert main(["report", *folders, folders[0]]) == 0
    assert [row[0] for row in Page("report.html").rows[1:4]] == ["a/run", "b/run", "MB"]


@pytest.mark.parametrize(
    "changes",
    [
        {"config": None},
        {"config": lambda config: config | {"format_version": 99}},
        {"config": lambda config: config | {"metrics": 3}},
        {"config": lambda config: config | {"placement": []}},
        {"config": lambda config: config | {"mesh": {"data": 0, "pipeline": 1, "tensor": 10**9}}},
        {"summary": lambda summary: summary | {"bytes_sent_by_group": [3]}},
        {"summary": lambda summary: [summary]},
        {"summary": lambda summary: summary | {"memory_bytes": []}},
        {"summary": lambda summary: summary | {"stage": "zero4"}},
        {"summary": lambda summary: summary | {"workload": {"parameters": 1, "ranks": 0}}},
        {"trace": lambda trace: {"traceEvents": [1]}},
        {"trace": lambda trace: {"traceEvents": [{"cat": "step"}]}},
    ],
)
def test_a_damaged_folder_gets_one_message(changes, copy_run, capsys):
    assert main(["report", copy_run("broken", **changes)]) == 2
    err = capsys.readouterr().err
    assert "broken" in err and err.count("\n") == 1 and not Path("broken/report.html").exists()


def test_a_damaged_line_of_the_log_is_named_once(copy_run, capsys):
    log = Path(copy_run("broken"), "metrics.jsonl")
    log.write_text("cut short\n" + log.read_text())
    assert main(["report", "broken"]) == 2
    assert capsys.readouterr().err == f"minitrain: error: {log} is damaged at line 1\n"
