"""The report on a mesh, and the GPT's tour."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from minitrain.cli.main import main
from minitrain.report import charts
from minitrain.report.mesh_spans import BUBBLE, TENSOR, bubble_share, on_mesh
from minitrain.report.stored_run import read_run
from minitrain.report.tours import gpt_tour
from minitrain.report.traced_step import Span, TracedStep
from minitrain.runs.folder import read_json
from tests.fixtures import tiny
from tests.jobs import run_job
from tests.report.pages import Page


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("mesh") / "run"
    flags = (
        "--recipe gpt --layers 2 --heads 2 --width 8 --context 8 --batch-size 3 --steps 1 --test-samples 1"
    )
    job = run_job(4, f"-m minitrain.ddp {flags} --tp-size 2 --pp-size 2 --trace --out {out}".split())
    assert job.returncode == 0, job.stderr
    return out


def test_the_page_shows_who_holds_what_and_what_each_group_sends(folder):
    assert main(["report", str(folder), str(tiny.RUN_V1), "--out", "page.html"]) == 0
    page, summary = Page("page.html"), read_json(folder / "summary.json")
    frame = "".join(page.text.partition("TP 2 × PP 2, ddp")[2].partition("Whole on every")[0].split())
    cells = [f"rank{rank}{size / 1e6:.2f}MB" for rank, size in enumerate(summary["model_state_bytes"])]
    assert frame == "".join(["tokenstoblock1", *cells[:2], "block2tohead", *cells[2:]])
    assert "This folder does not say" in page.text
    for group in ("pipeline", "tensor"):
        sent = max(rank[group] for rank in summary["bytes_sent_by_group"])
        assert [row[-2] for row in page.rows if row[:1] == [charts.LABELS[group]]] == [f"{sent / 1e6:.2f}"]
    assert "a core each it would be 25%" in page.text and "held 2, 1 of 3 micro-batches" in page.text


def test_the_timeline_has_the_schedule(folder):
    step = read_run(folder).traced
    for rank, order in ((0, "f1 f2 b1 f3 b2 b3"), (3, "f1 b1 f2 b2 f3 b3")):
        own = [span for span in step.spans if span.rank == rank]
        passes = dict.fromkeys(f"{span.activity[0]}{span.micro_batch}" for span in own if span.micro_batch)
        assert " ".join(passes) == order
        assert {TENSOR, BUBBLE} <= {span.activity for span in own}
    assert 0 < bubble_share(step) < 1


def test_the_bubble_of_a_perfect_pipeline_is_the_formulas():
    """Two stages and two micro-batches under GPipe, with passes of 1 ms. The last gather carries the loss."""
    rows = ["f f . . b b g", ". f f b b G"]
    names = {"f": "forward", "b": "backward", ".": "send_receive", "g": "all_gather", "G": "all_gather"}
    spans = [
        Span(rank, names[mark], start, 2 if mark == "G" else 1, False)
        for rank, row in enumerate(rows)
        for start, mark in enumerate(row.split())
    ]
    step = on_mesh(TracedStep("step 1", 2, 7, spans, []), tp_size=1, pp_size=2)
    assert bubble_share(step) == pytest.approx(1 / 3)
    assert [(s.activity, s.start, s.end) for s in step.spans[-2:]] == [(BUBBLE, 5, 6), ("all_gather", 6, 7)]


def test_layers_names_stay_text(folder):
    shutil.copytree(folder, "run", ignore=shutil.ignore_patterns("trace.json"))
    config = Path("run/config.json")
    config.write_text(config.read_text().replace('"tokens"', '"<b>x"').replace('"positions.', '"<i>y.'))
    assert main(["report", "run"]) == 0
    page = Page("run/report.html")
    assert "<b>x to block1" in page.text and "rank: <i>y, " in page.text and "b" not in dict(page.tags)


@pytest.mark.parametrize("ranks", range(2, 9))
def test_every_mesh_of_the_gpts_tour_fits_its_model(ranks, capsys):
    tour = gpt_tour(ranks)
    flags = tour.flags.replace("--steps 10 --test-samples 48", "--vocabulary 9")
    for stop in tour.stops[2:]:
        assert main(f"plan {flags} {stop.flags} --ranks {stop.ranks}".split()) == 0, capsys.readouterr().err


@pytest.mark.slow
def test_the_gpts_tour_has_one_hash_and_each_groups_traffic(capsys):
    assert main(["tour", "--recipe", "gpt", "--ranks", "2", "--steps", "1", "--out", "tour"]) == 0
    out = capsys.readouterr().out
    rows = [line.split() for line in out.splitlines() if " ddp " in line or " zero3 " in line]
    assert [" ".join(row[:-8]) for row in rows] == [
        *("DP 2 ddp", "DP 2 zero3", "TP 2 ddp", "PP 2 ddp", "DP 2 × TP 2 × PP 2 zero3")
    ]
    sends = [[float(cell) > 0 for cell in row[-6:-3]] for row in rows]
    assert sends == [[1, 0, 0], [1, 0, 0], [0, 0, 1], [0, 1, 0], [1, 1, 1]]
    assert len({row[-1] for row in rows}) == 1 and "All five runs ended with the same weights" in out
    with Image.open("tour/tour.png") as picture:
        colours = {f"#{r:02x}{g:02x}{b:02x}" for _, (r, g, b) in picture.convert("RGB").getcolors(1 << 20)}
    assert colours >= {charts.COLOURS[TENSOR], charts.COLOURS[BUBBLE]}
