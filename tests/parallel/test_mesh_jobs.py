"""Jobs on a mesh that end early: by a rank's death, or to go on with other ranks."""

import json
import time
from pathlib import Path

import pytest

from tests.jobs import outcome, run_job, run_program


@pytest.mark.parametrize("ending", ["raise RuntimeError('out of luck')", "os.kill(os.getpid(), 9)"])
def test_a_rank_that_dies_in_a_pipeline_ends_the_job(ending):
    program = f"""import os, pathlib, time, numpy as np
from minitrain import Engine, nn
engine = Engine(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), pp_size=3)
for number in range(5):
    if number == 2 and engine.comm.rank == 1:
        pathlib.Path("died").write_text(str(time.time()))
        {ending}
    engine.backward(*engine.forward(np.ones((200_000, 4))))
engine.update(0.1)
"""
    job = run_program(3, program)
    print(f"ended after {time.time() - float(Path('died').read_text()):.1f} s")
    assert job.returncode != 0 and "never arrived" not in job.stderr
    assert job.stderr.count("RuntimeError: out of luck") == ("raise" in ending)
    assert job.stderr.count("minitrain:") <= 1


@pytest.mark.slow
def test_a_run_that_is_stopped_on_eight_ranks_ends_on_one_with_the_unbroken_hash():
    def run(ranks, stage, *flags):
        job = run_job(ranks, ["-m", f"minitrain.{stage}", *flags])
        assert job.returncode == 0, job.stderr

    gpt = (
        "--recipe",
        "gpt",
        "--layers",
        2,
        "--width",
        16,
        "--context",
        8,
        "--dropout",
        0.1,
        "--test-samples",
        9,
    )
    common = (
        *gpt,
        "--exact",
        "--micro-batch-size",
        5,
        "--slices",
        4,
        "--train-steps",
        6,
        "--evaluate-every",
        3,
    )
    run(1, "ddp", *common, "--out", "unbroken")
    run(8, "zero3", *common, "--mp_size", 2, "--pp-size", 2, "--dp_size", 2, "--steps", 3, "--out", "moved")
    refused = run_job(1, ["-m", "minitrain.ddp", "--resume", "moved", "--tp-size", 3])
    assert refused.returncode == 2 and "began with --slices 4" in refused.stderr
    run(1, "zero1", "--resume", "moved")
    assert outcome("moved") == outcome("unbroken")
    assert json.loads(Path("moved/config.json").read_text())["tp_size"] == 1
