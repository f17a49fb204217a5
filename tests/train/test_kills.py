"""SIGKILL at random moments of a run that checkpoints every step. `make test-kills` sets how many."""

import os
import random
import shlex
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.jobs import Job, outcome, run_job, steps_logged

STEPS, STAGES = 24, ["ddp", "zero1", "zero2", "zero3"]
FLAGS = shlex.split(
    "--recipe xla-convnet --data fake --train-samples 90 --test-samples 30 --epochs 3 --batch-size 12 "
    "--exact --micro-batch-size 4 --precision fp16 --loss-scale 262144 --ema 0.9 --dropout 0.2 "
    "--schedule cosine --bucket-size 0 --checkpoint-every 1 --out"
)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    job = run_job(2, ["-m", "minitrain.zero3", *FLAGS, folder])
    assert job.returncode == 0, job.stderr
    assert steps_logged(folder) == STEPS
    return outcome(folder)


def kill_once(rng, folder):
    """Where the kill struck, or None if the run won the race."""
    ranks, after = rng.randint(1, 4), rng.randrange(STEPS)
    victim = rng.choice(["everything", "mpirun", *[f"rank {rng.randrange(ranks)}"] * 2])
    with Job(ranks, ["-m", f"minitrain.{rng.choice(STAGES)}", *FLAGS, folder]) as job:
        processes = [job.rank(rank) for rank in range(ranks)]
        targets = {f"rank {rank}": [process] for rank, process in enumerate(processes)}
        targets |= {"everything": [*processes, job.launcher], "mpirun": [job.launcher]}
        job.wait_until(lambda: (folder / "config.json").exists() and steps_logged(folder) >= after)
        time.sleep(rng.uniform(0, 0.04))  # About a step, so that the kill may fall anywhere in one.
        for process in targets[victim]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        status = job.finish().returncode
    if (folder / "summary.json").exists():
        return None
    assert status != 0
    writing = ", inside a checkpoint" * (folder / "checkpoint.h5.partial").exists()
    return f"killed {victim} of {ranks} after step {steps_logged(folder)}{writing}"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("KILLS", "1"))))
def test_a_killed_run_resumes_to_the_unbroken_run(unbroken, seed):
    rng = random.Random(seed)
    for attempt in range(10):
        folder = Path(f"run-{attempt}")
        if where := kill_once(rng, folder):
            break
    assert where, "every run finished before its kill"
    print(f" {where}")
    logged = steps_logged(folder)
    job = run_job(rng.randint(1, 4), ["-m", f"minitrain.{rng.choice(STAGES)}", "--resume", folder])
    assert job.returncode == 0, job.stderr
    assert any(f"Resuming from step {step}\n" in job.stdout for step in (logged - 1, logged))
    assert outcome(folder) == unbroken
