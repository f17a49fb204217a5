"""However one rank ends, the whole job ends, with a status and one cause. `finish` looks for survivors."""

import signal
from pathlib import Path

import pytest

from tests.jobs import Job, line_of, run_program

slow = pytest.mark.slow

PROGRAM = """import os, signal, sys, time
import numpy as np
from minitrain import Communicator
world = Communicator()
world.barrier()
if world.rank in {failing}:
    print("written before the end")
    {ending}
{others}
"""
WAIT, WORK = "world.all_reduce(np.ones(3))", "time.sleep(1000)"


def fail(ending, others=WAIT, failing=(1,), ranks=3):
    return run_program(ranks, PROGRAM.format(failing=failing, ending=ending, others=others))


@pytest.mark.parametrize(
    ("failing", "others", "ranks"),
    [
        ((1,), WAIT, 3),
        pytest.param((0,), WAIT, 3, marks=slow),
        pytest.param((2,), WORK, 3, marks=slow),
        pytest.param((0, 1, 2), WAIT, 3, marks=slow),
        pytest.param((3, 5, 7), WAIT, 8, marks=slow),
    ],
)
def test_an_exception_ends_the_job_with_one_traceback(failing, others, ranks):
    job = fail("raise ValueError('no ' + 'such thing')", others, failing, ranks)
    assert job.returncode == 1
    assert job.stderr.count("Traceback") == job.stderr.count("ValueError: no such thing") == 1
    assert any(f"rank {rank} failed" in job.stderr for rank in failing)
    assert "written before the end" in job.stdout


@pytest.mark.parametrize(
    ("ending", "others", "status", "cause"),
    [
        ("sys.exit(3)", WAIT, 3, "called sys.exit(3) at"),
        ("raise SystemExit", WAIT, 1, "exited while rank 0 waits for it in all_reduce(3 × float64, sum)"),
        pytest.param("sys.exit(0)", WAIT, 1, "called sys.exit(0) at", marks=slow),
        pytest.param("sys.exit(256)", WAIT, 1, "called sys.exit(256) at", marks=slow),
        pytest.param("sys.exit('bye')", WORK, 1, "called sys.exit('bye') at", marks=slow),
        pytest.param("sys.exit(3)", WORK, 3, "called sys.exit(3) at", marks=slow),
        pytest.param("os._exit(0)", WAIT, 1, "called os._exit(0) at", marks=slow),
        pytest.param("os._exit(5)", WORK, 5, "called os._exit(5) at", marks=slow),
        pytest.param("exit()", "Communicator()", 1, "exited while rank 0 waits for it in Comm", marks=slow),
        pytest.param("exit()", "world.receive(np.ones(1), 1)", 1, "exited while rank 0 waits", marks=slow),
    ],
)
def test_an_exit_ends_the_job(ending, others, status, cause):
    job = fail(ending, others, ranks=2)
    assert job.returncode == status
    assert job.stderr.count("minitrain: error:") == 1
    assert f"rank 1 {cause}" in job.stderr
    assert "Traceback" not in job.stderr
    assert "written before the end" in job.stdout


@pytest.mark.parametrize("name", ["SIGKILL", pytest.param("SIGSEGV", marks=slow)])
def test_a_killed_rank_ends_the_job(name):
    job = fail(f"os.kill(os.getpid(), signal.{name})")
    assert job.returncode != 0
    assert f"signal {getattr(signal, name):d}" in job.stdout + job.stderr


@pytest.mark.parametrize("ending", ["raise ValueError", pytest.param("raise SystemExit", marks=slow)])
def test_a_rank_that_ends_before_it_starts_mpi_ends_the_job(ending):
    program = f"""import time
from minitrain import Communicator
from minitrain.comm.supervision.mpi_init import rank_from_environment
if rank_from_environment() == 1:
    {ending}
time.sleep(1)  # Open MPI notices by itself only if another rank has started MPI already.
Communicator().barrier()
"""
    job = run_program(3, program)
    assert job.returncode != 0
    assert job.stderr.strip()


@slow
@pytest.mark.parametrize("start", ["", "from mpi4py import MPI"])
def test_a_rank_that_never_makes_its_communicator_ends_the_job(start):
    program = f"""import time
{start}
from minitrain import Communicator
from minitrain.comm.supervision.mpi_init import rank_from_environment
if rank_from_environment() == 1:
    time.sleep(1000)
Communicator(timeout=1)
"""
    job = run_program(2, program)
    assert job.returncode != 0
    assert "some rank never arrived" in job.stderr


LOOP = """import pathlib
from minitrain import Communicator
world = Communicator()
while True:
    world.barrier()
    pathlib.Path("running").touch()
"""


@pytest.mark.parametrize("victim", ["mpirun", pytest.param("the ranks' parent", marks=slow)])
def test_a_killed_launcher_leaves_no_rank_behind(victim):
    with Job(2, ["-c", LOOP]) as job:
        job.wait_until(Path("running").exists)
        (job.launcher if victim == "mpirun" else job.rank(0).parent()).kill()
        assert job.finish().returncode != 0


@slow
def test_a_frozen_rank_does_not_hold_up_the_end_for_ever():
    program = """import os, signal
from minitrain import Communicator
if Communicator(timeout=5).rank == 1:
    os.kill(os.getpid(), signal.SIGSTOP)
"""
    job = run_program(2, program)
    assert job.returncode != 0
    assert "rank 1 has not answered" in job.stderr


def test_ranks_may_end_at_different_times_and_catch_their_own_exits():
    program = """import multiprocessing, sys, time
from minitrain import Communicator
world = Communicator()
try:
    sys.exit(4)
except SystemExit:
    world.barrier()
if world.rank == 0:
    child = multiprocessing.get_context("fork").Process(target=sys.exit, args=[7])
    child.start()
    child.join()
    time.sleep(1.5)
    print("the child gave", child.exitcode)
"""
    job = run_program(3, program, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert (job.returncode, job.stdout, job.stderr) == (0, "the child gave 7\n", "")


@slow
def test_a_status_that_all_ranks_share_comes_through_quietly():
    job = fail("sys.exit(21)", failing=(0, 1, 2))
    assert job.returncode == 21
    assert "minitrain" not in job.stderr


@pytest.mark.parametrize("level", ["multiple", pytest.param("single", marks=slow)])
def test_a_program_may_use_mpi4py_itself(level):
    program = f"""import time
import mpi4py
mpi4py.rc.thread_level = {level!r}
from mpi4py import MPI
import numpy as np
from minitrain import Communicator
half = Communicator(mpi_comm=MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank % 2))
total = MPI.COMM_WORLD.allreduce(int(half.all_reduce(np.array([MPI.COMM_WORLD.rank]))[0]))
first = MPI.COMM_WORLD.rank == 0
time.sleep(0.7 * first)
MPI.Finalize()
time.sleep(0.3)
if first:
    print(total)
"""
    job = run_program(3, program)
    assert (job.returncode, job.stdout, job.stderr) == (0, "5\n", "")


@slow
@pytest.mark.parametrize("overlap", [False, True])
def test_an_exception_in_a_users_layer_ends_training(overlap):
    program = f"""import numpy as np
from minitrain import Communicator, Settings, Trainer, nn
rank = Communicator().rank
class Faulty(nn.ReLU):
    def forward(self, x, context):
        if rank == 1 and context.step == 3:
            raise KeyError("in step three")
        return super().forward(x, context)
model = nn.Sequential(nn.Linear(4, 4), Faulty(), nn.Linear(4, 2))
data = np.ones((64, 4)), np.zeros(64, int)
Trainer(model, data, data, Settings(steps=9, bucket_size=0, overlap={overlap})).fit("run")
"""
    job = run_program(3, program)
    assert job.returncode == 1
    assert job.stderr.count("Traceback") == 1
    assert f"line {line_of(program, 'raise Key').partition(':')[2]}, in forward" in job.stderr


@slow
def test_eight_ranks_train():
    flags = "--data fake --hidden 16 --steps 10 --test-samples 100"
    with Job(8, ["-m", "minitrain.zero3", *flags.split()]) as job:
        done = job.finish()
    assert done.returncode == 0, done.stderr
    assert "on 8 ranks" in done.stdout
    assert done.stdout.count("Test Acc:") == 1
