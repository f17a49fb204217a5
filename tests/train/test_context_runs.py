"""Whole runs with context parallelism: what they print and report, how they resume, and how they end."""

import json
import re
import signal
from pathlib import Path

import pytest

from minitrain.cli.main import main
from minitrain.meter.formulas import Workload, bytes_sent_per_step, model_state_bytes
from tests.jobs import Job, outcome, run_job, steps_logged

pytestmark = pytest.mark.slow

LLAMA = (
    "--recipe llama --layers 2 --width 16 --heads 4 --kv-heads 2 --context 16 --dropout 0.1 --batch-size 5"
)
EXACT = f"{LLAMA} --test-samples 4 --exact --micro-batch-size 2 --context-blocks 4 --slices 2 --recompute"


def train(ranks, flags):
    job = run_job(ranks, ["-m", "minitrain.zero3", *flags.split()])
    assert job.returncode == 0, job.stderr
    return job.stdout


def test_a_run_shows_its_tokens_and_its_ring_and_resumes_on_one_process():
    printed = train(4, f"{EXACT} --train-steps 4 --steps 2 --cp-size 2 --tp-size 2 --trace --out ring")
    assert "Mesh: TP 2 × CP 2" in printed and "Context rank 0: tokens 0–3 and 12–15 of each window" in printed
    summary = json.loads(Path("ring/summary.json").read_text())
    # 2 layers, 5 windows of 16 tokens, a key and a value of 4 columns per rank, 4 bytes; 3·3 + 4 hops of a quarter.
    expected = 2 * 5 * 16 * 8 * 4 * 13 / 4
    assert summary["formula_by_group"] == {"context": expected}
    assert [sent["context"]["shift"]["bytes_sent"] for sent in summary["traffic_by_group"]] == [expected] * 4
    assert re.search(r"round the context ring +0\.017 +0\.017", printed)

    assert main(["report", "ring", "--out", "ring.html"]) == 0
    page = Path("ring.html").read_text()
    assert "tokens 4–7 and 8–11" in page and "round the context ring" in page and "ring hops" in page

    train(1, "--resume ring")
    train(1, f"{EXACT} --train-steps 4 --out alone")
    resumed, unbroken = outcome("ring"), outcome("alone")
    assert (resumed["hash"], resumed["metrics"]) == (unbroken["hash"], unbroken["metrics"])


def test_a_run_with_experts_and_virtual_stages_is_reported_beside_its_formulas():
    mesh = "--experts 4 --ep-size 2 --pp-size 2 --pipeline interleaved --micro-batch-size 1 --batch-size 8"
    printed = train(4, f"{LLAMA} --layers 4 --train-steps 2 --test-samples 4 {mesh} --trace --out run")
    assert "Expert rank 1: experts 2–3" in printed and "Pipeline stage 2, on pipeline rank 0" in printed
    assert "is at least 11% of a step" in printed  # (P − 1)/(m·V + P − 1)
    summary = json.loads(Path("run/summary.json").read_text())
    formula = model_state_bytes("zero3", Workload(**summary["workload"]))
    assert max(summary["model_state_bytes"]) == pytest.approx(sum(formula.values()), rel=0.01)
    most = max(sent["experts"] for sent in summary["bytes_sent_by_group"])
    assert most == pytest.approx(
        summary["formula_by_group"]["experts"], rel=0.2
    )  # The load is not quite even.

    assert main(["report", "run", "--out", "run.html"]) == 0
    page = Path("run.html").read_text()
    assert "experts 0–1" in page and page.count("Each expert’s share of the tokens") == 4


def test_the_formula_counts_the_collectives_of_a_separate_w_pass():
    mesh = "--cp-size 2 --pp-size 2 --pipeline zb-h1"
    train(4, f"{LLAMA} --train-steps 1 --test-samples 1 {mesh} --out run")
    summary = json.loads(Path("run/summary.json").read_text())
    formula = bytes_sent_per_step("zero3", Workload(**summary["workload"]))
    assert max(sent["data"] for sent in summary["bytes_sent_by_group"]) == pytest.approx(formula, rel=0.01)


FAILING = """
from minitrain import Communicator, Engine, models
from minitrain.nn.tiled_attention import RunningGradient
import numpy as np

def add(*arguments):
    raise ZeroDivisionError("in the ring")

if Communicator().rank == 1:
    RunningGradient.add = add
engine = Engine(models.gpt(5, layers=1, width=8, context=12), cp_size=3)
engine.backward(*engine.forward(np.zeros((1, 12), int)))
"""


def test_an_error_in_the_ring_ends_the_job_with_one_cause():
    Path("program.py").write_text(FAILING)
    job = run_job(3, ["program.py"])
    assert job.returncode == 1
    assert job.stderr.count("Traceback") == 1 and "ZeroDivisionError: in the ring" in job.stderr


def test_a_rank_that_is_killed_ends_the_job():
    with Job(
        2, ["-m", "minitrain.ddp", *f"{LLAMA} --cp-size 2 --train-steps 100000 --out run".split()]
    ) as job:
        job.wait_until(lambda: steps_logged("run"))
        job.rank(1).send_signal(signal.SIGKILL)
        ended = job.finish()
    assert ended.returncode != 0 and "Traceback" not in ended.stderr
