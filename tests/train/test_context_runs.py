"""Whole runs with context parallelism: what they print and report, how they resume, and how they end."""

import json
import re
import signal
from pathlib import Path

import pytest

from minitrain.cli.main import main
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
    assert summary["ring_bytes_formula"] == expected
    assert [sent["context"] for sent in summary["bytes_sent_by_group"]] == [
        pytest.approx(expected, rel=0.02)
    ] * 4
    assert re.search(r"round the context ring +0\.017 +0\.017", printed)

    assert main(["report", "ring", "--out", "ring.html"]) == 0
    page = Path("ring.html").read_text()
    assert "tokens 4–7 and 8–11" in page and "round the context ring" in page and "ring hops" in page

    train(1, "--resume ring")
    train(1, f"{EXACT} --train-steps 4 --out alone")
    resumed, unbroken = outcome("ring"), outcome("alone")
    assert (resumed["hash"], resumed["metrics"]) == (unbroken["hash"], unbroken["metrics"])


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
