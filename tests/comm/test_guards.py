"""Calls that differ, and ranks that never arrive, give an error that says who did what, and where."""

import inspect
import re
import time
from pathlib import Path

import numpy as np
import pytest

from minitrain import Communicator
from minitrain.comm import CollectiveMismatch
from tests.jobs import Job, line_of, run_program, steps_logged
from tests.ranks import on_ranks

slow = pytest.mark.slow
X = np.ones(6, np.float32)

# name: (what ranks 0 and 2 call, what rank 1 calls, and how the two calls are listed)
MISMATCHES = {
    "collective": (
        lambda comm: comm.all_reduce(X),
        lambda comm: comm.all_gather(X),
        ("all_reduce(6 × float32, sum)", "all_gather(6 × float32)"),
    ),
    "size": (
        lambda comm: comm.reduce_scatter(X),
        lambda comm: comm.reduce_scatter(X[:3]),
        ("reduce_scatter(6 × float32, sum)", "reduce_scatter(3 × float32, sum)"),
    ),
    "too long to be buffered": (
        lambda comm: comm.all_gather(np.ones(10**6)),
        lambda comm: comm.barrier(),
        ("all_gather(1000000 × float64)", "barrier()"),
    ),
    "dtype of the same size": (
        lambda comm: comm.all_to_all(X),
        lambda comm: comm.all_to_all(X.view(np.int32)),
        ("all_to_all(6 × float32)", "all_to_all(6 × int32)"),
    ),
    "operation": (
        lambda comm: comm.all_reduce(X),
        lambda comm: comm.all_reduce(X, op="max"),
        ("all_reduce(6 × float32, sum)", "all_reduce(6 × float32, max)"),
    ),
    "root": (
        lambda comm: comm.broadcast(X.copy(), 0),
        lambda comm: comm.broadcast(X.copy(), 1),
        ("broadcast(6 × float32, root 0)", "broadcast(6 × float32, root 1)"),
    ),
    "split": (
        lambda comm: comm.barrier(),
        lambda comm: comm.split(0),
        ("barrier()", "split()"),
    ),
}


def caught(call, *arguments):
    try:
        call(*arguments)
    except CollectiveMismatch as error:
        return str(error)


def make_mismatches(world):
    results = {}
    for variant in ("ordered", "ring", "mpi"):
        comm = Communicator(variant)
        for name, calls in MISMATCHES.items():
            results[variant, name] = caught(calls[comm.rank == 1], comm)
        results[variant, "afterwards"] = comm.all_reduce(X * comm.rank).tolist()
    pair = world.split(world.rank > 0)
    results["group"] = caught(pair.all_reduce, X[: world.rank])
    if world.rank == 0:
        results["message"] = caught(world.send, X, 2)
    if world.rank == 2:
        results["message"] = caught(world.receive, np.empty(3), 0)
    results["afterwards"] = world.all_reduce(X * world.rank).tolist()
    return results


@pytest.mark.parametrize("variant", ["ordered", "ring", "mpi"])
@pytest.mark.parametrize("name", MISMATCHES)
def test_every_rank_gets_every_ranks_call_and_line(variant, name):
    *calls, listed = MISMATCHES[name]
    lines = [f"{listed[r == 1]} at {__file__}:{inspect.getsourcelines(calls[r == 1])[1]}" for r in range(3)]
    expected = ["the ranks made different calls:", *(f"  rank {r}: {line}" for r, line in enumerate(lines))]
    for results in on_ranks(3, make_mismatches):
        assert results[variant, name].splitlines() == expected


def test_a_group_names_its_ranks_by_their_numbers_in_the_job():
    outside, *inside = (results["group"] for results in on_ranks(3, make_mismatches))
    assert outside is None
    for message in inside:
        assert "rank 1: all_reduce(1 × float32" in message
        assert "rank 2: all_reduce(2 × float32" in message


def test_both_ends_of_a_message_learn_of_a_mismatch():
    for results in on_ranks(3, make_mismatches)[::2]:
        assert f"rank 0: send(6 × float32) to rank 2 at {__file__}" in results["message"]
        assert f"rank 2: receive(3 × float64) from rank 0 at {__file__}" in results["message"]


def test_a_caught_mismatch_leaves_no_stray_data():
    for key in ("afterwards", *((variant, "afterwards") for variant in ("ordered", "ring", "mpi"))):
        assert [results[key] for results in on_ranks(3, make_mismatches)] == [[3] * 6] * 3


TWO_WAYS = """import os, signal, time
import numpy as np
from minitrain import Communicator
world, other = Communicator(), Communicator()
world.guard.timeout = {timeout}
x = np.ones(2)
if world.rank == {odd}:
    {odd_call}  # odd
else:
    {usual_call}  # usual
"""


def two_ways(ranks, odd_call, usual_call="world.all_reduce(x)", odd=1, timeout=300):
    program = TWO_WAYS.format(**locals())
    job = run_program(ranks, program)
    assert job.returncode == 1
    assert job.stderr.count("minitrain: error:") == 1
    assert "Traceback" not in job.stderr
    return job.stderr


@pytest.mark.parametrize(
    ("ranks", "odd_call", "usual_call", "listed"),
    [
        (2, "world.send(x, 0)", "world.send(x, 1)", "send(2 × float64) to rank 0"),
        pytest.param(8, "world.barrier()", "world.all_reduce(x)", "barrier()", marks=slow),
        pytest.param(3, "other.all_reduce(x)", "world.all_reduce(x)", "all_reduce(2 × f", marks=slow),
        pytest.param(3, "world.receive(x, 0)", "world.barrier()", "receive(2 × float64) from", marks=slow),
        pytest.param(2, "Communicator()", "world.barrier()", "Communicator()", marks=slow),
    ],
)
def test_an_uncaught_mismatch_or_deadlock_is_printed_once(ranks, odd_call, usual_call, listed):
    message = two_ways(ranks, odd_call, usual_call)
    calls = dict(re.findall(r"^  rank (\d+): (.*)$", message, re.MULTILINE))
    assert len(calls) >= (2 if "wait for each other" in message else ranks)  # A bystander may be late.
    assert calls["1"].startswith(listed)
    for rank, call in calls.items():
        assert line_of(TWO_WAYS, "# odd" if rank == "1" else "# usual") in call


def test_a_late_rank_is_named_with_its_stack():
    message = two_ways(3, "time.sleep(1000)", timeout=1)
    assert "rank 1 never arrived" in message
    assert "waited 1 s in all_reduce(2 × float64, sum) at " in message
    assert line_of(TWO_WAYS, "# usual") in message
    assert "Rank 1 is busy" in message
    assert "time.sleep(1000)  # odd" in message


@slow
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_rank_is_named(frozen):
    message = two_ways(2, "os.kill(os.getpid(), signal.SIGSTOP)", odd=frozen, timeout=1)
    assert f"rank {frozen} never arrived" in message
    assert f"Rank {frozen} does not answer" in message


@slow
def test_a_caught_timeout_does_not_turn_into_a_hang():
    program = """import time
from minitrain.comm import CollectiveTimeout, Communicator
world = Communicator()
world.guard.timeout = 0.5
time.sleep(1000 * world.rank)
for attempt in range(2):
    try:
        world.barrier()
    except CollectiveTimeout:
        print("caught")
"""
    job = run_program(2, program)
    assert (job.returncode, job.stdout) == (1, "caught\ncaught\n")
    assert "rank 1 never arrived" in job.stderr


@slow
def test_slow_ranks_and_chains_of_waiting_are_no_deadlock():
    program = """import threading, time
import numpy as np
from minitrain import Communicator
world, other = Communicator(), Communicator()
x = np.ones(1)
if world.rank == 0:
    time.sleep(5)
else:
    world.receive(x, world.rank - 1)
if world.rank < 2:
    world.send(x, world.rank + 1)
world.barrier()
# All main threads wait in a ring, which their other threads will break.
threading.Timer(5, other.send, [x, (world.rank + 1) % 3]).start()
other.receive(x.copy(), (world.rank - 1) % 3)
"""
    job = run_program(3, program)
    assert (job.returncode, job.stderr) == (0, "")


@slow
def test_suspending_the_whole_job_is_no_timeout():
    program = """import pathlib, time
from minitrain import Communicator
world = Communicator(timeout=6)
if world.rank == 1:
    time.sleep(0.5)
    pathlib.Path("waiting").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    time.sleep(0.5)
world.barrier()
"""
    with Job(2, ["-c", program]) as job:
        ranks = [job.rank(0), job.rank(1)]
        job.wait_until(Path("waiting").exists)
        for process in ranks:
            process.suspend()
        time.sleep(7)
        Path("go").touch()
        for process in ranks:
            process.resume()
        assert job.finish().returncode == 0


@slow
@pytest.mark.parametrize("overlap", [False, True])
def test_a_mismatch_in_training_points_at_the_users_line(overlap):
    program = f"""import numpy as np
from minitrain import Settings, Trainer, nn
data = np.ones((64, 4)), np.zeros(64, int)
model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2))
trainer = Trainer(model, data, data, Settings(bucket_size=0, overlap={overlap}))
if trainer.comm.rank == 0:
    trainer.evaluate()  # only on rank 0
trainer.step()  # everywhere
"""
    job = run_program(2, program)
    assert job.returncode == 1
    assert job.stderr.count("the ranks made different calls") == 1
    assert line_of(program, "# only on rank 0") in job.stderr
    assert line_of(program, "# everywhere") in job.stderr


@slow
@pytest.mark.parametrize("extra", ["--collectives=mpi", "--overlap"])
def test_the_timeout_flag_names_a_rank_that_is_frozen_during_training(extra):
    flags = f"--data fake --epochs 999 --timeout 5 --bucket-size 0 --out run {extra}"
    with Job(3, ["-m", "minitrain.zero3", *flags.split()]) as job:
        job.wait_until(lambda: steps_logged("run"))
        job.rank(2).suspend()
        done = job.finish()
    assert done.returncode == 1
    assert done.stderr.count("minitrain: error:") == 1
    assert "waited 5 s" in done.stderr
    assert "Rank 2 does not answer" in done.stderr
