"""SIGINT, SIGTERM and SIGUSR1 end a run at the next step boundary, with a checkpoint."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from minitrain.cli.train import main
from minitrain.comm.supervision import signals
from minitrain.comm.supervision.mpi_library import library_name, start_mpi
from minitrain.comm.supervision.signals import Stopped
from minitrain.comm.supervision.spawn import find_mpirun, kill_tree
from tests.fixtures import tiny
from tests.jobs import PATIENCE, Job, outcome, run_program, steps_logged

slow = pytest.mark.slow
FLAGS = shlex.split("--data fake --hidden 8 --test-samples 50 --exact --micro-batch-size 15 --dropout 0.1")
ENDLESS = ["-m", "minitrain.zero3", *FLAGS, "--epochs", "9999", "--out", "run"]


def stopped_at(stdout, name):
    (step,) = re.findall(rf"Stopped by {name} after step (\d+)\. Go on with --resume run", stdout)
    assert steps_logged("run") == int(step)
    assert not Path("run/summary.json").exists()
    return int(step)


def forwards(name):
    start_mpi()
    if name != "SIGUSR1" and library_name().startswith("Open MPI"):
        pytest.skip(f"Open MPI's mpirun answers {name} by killing the ranks")


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("SIGUSR1", "mpirun"),
        pytest.param("SIGINT", "mpirun", marks=slow),
        pytest.param("SIGTERM", "mpirun", marks=slow),
        pytest.param("SIGTERM", "one rank", marks=slow),
        pytest.param("SIGINT", "every rank", marks=slow),
    ],
)
def test_zero3_on_four_ranks_is_stopped_and_goes_on_as_zero1_on_three(name, target):
    number = signal.Signals[name]
    if target == "mpirun":
        forwards(name)
    with Job(4, ENDLESS) as job:
        job.wait_until(lambda: steps_logged("run") > 2)
        ranks = [job.rank(rank) for rank in range(4)]
        for process in {"mpirun": [job.launcher], "one rank": ranks[2:3], "every rank": ranks}[target]:
            process.send_signal(number)
        done = job.finish()
    assert done.returncode == 128 + number
    assert "Traceback" not in done.stderr
    step = stopped_at(done.stdout, name)

    with Job(3, ["-m", "minitrain.zero1", "--resume", "run", "--steps", step + 5]) as job:
        assert f"Resuming from step {step}\n" in job.finish().stdout
    assert main("ddp", [*FLAGS, "--steps", str(step + 5), "--out", "unbroken"]) == 0
    assert outcome("run") == outcome("unbroken")


@slow
@pytest.mark.parametrize("ranks", [0, 2])
def test_ctrl_c_at_a_terminal(ranks):
    """The terminal signals its whole foreground process group."""
    if ranks:
        forwards("SIGINT")
    keyboard, terminal = os.openpty()
    take_terminal = "import os, sys; os.open(os.ttyname(0), os.O_RDWR); os.execv(sys.argv[1], sys.argv[1:])"
    launcher = [find_mpirun(), "-n", str(ranks)] if ranks else []
    command = [sys.executable, "-c", take_terminal, *launcher, sys.executable, *ENDLESS]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, stdin=terminal, start_new_session=True, **pipes) as job:
        try:
            while not steps_logged("run"):
                with pytest.raises(subprocess.TimeoutExpired):
                    job.wait(0.05)
            os.write(keyboard, b"\x03")
            stdout, stderr = job.communicate(timeout=PATIENCE)
        finally:
            if job.poll() is None:
                kill_tree(job.pid)
            os.close(keyboard)
            os.close(terminal)
    assert job.returncode == 130
    assert "Traceback" not in stderr
    stopped_at(stdout, "SIGINT")


@pytest.mark.parametrize(
    ("moment", "who"),
    [
        ("minitrain.data", "(0, 1)"),
        pytest.param("mpi4py", "(0, 1)", marks=slow),
        pytest.param("minitrain.data", "(1,)", marks=slow),
    ],
)
def test_a_signal_during_start_up_gives_one_line_and_no_folder(moment, who):
    program = f"""import os, signal, sys
from minitrain.cli.train import main
def signal_on_import(event, arguments):
    rank = int(os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"])
    if event == "import" and arguments[0] == {moment!r} and rank in {who}:
        os.kill(os.getpid(), signal.SIGTERM)
sys.addaudithook(signal_on_import)
raise SystemExit(main("zero3", ["--data", "fake", "--out", "run"]))
"""
    job = run_program(2, program)
    assert job.returncode == 143
    assert job.stderr.count("minitrain: stopped by SIGTERM") == 1
    assert "Traceback" not in job.stderr
    assert not Path("run").exists()


def signalled(method, step, times=1, **settings):
    """A tiny Trainer that gets SIGINT when `method` is called with so many steps done."""
    trainer = tiny.trainer(**settings)
    plain = getattr(trainer, method)

    def with_signal(*arguments, **options):
        for _ in range(times * (trainer.engine.position.step == step)):
            signal.raise_signal(signal.SIGINT)
        return plain(*arguments, **options)

    setattr(trainer, method, with_signal)
    return trainer


@pytest.mark.parametrize(("method", "done", "stop"), [("step", 0, 1), ("step", 3, 4), ("evaluate", 4, 5)])
def test_a_signal_at_an_awkward_moment(method, done, stop, capsys):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(Stopped) as stopped:
        signalled(method, done).fit("run")
    assert stopped.value.code == 130
    assert stopped_at(capsys.readouterr().out, "SIGINT") == stop
    assert signal.getsignal(signal.SIGINT) is handler
    tiny.trainer().fit("run", resume=True)
    tiny.trainer().fit("unbroken")
    assert outcome("run") == outcome("unbroken")


@pytest.mark.parametrize(("method", "done"), [("step", 11), ("evaluate", 12)])
def test_a_signal_with_no_step_left_lets_the_run_finish(method, done):
    signalled(method, done).fit("run")
    tiny.trainer().fit("unbroken")
    assert outcome("run") == outcome("unbroken")


def test_the_advice_keeps_the_runs_length(capsys):
    with pytest.raises(Stopped):
        signalled("step", 0, steps=3).fit("run")
    assert "Go on with --resume run --steps 3\n" in capsys.readouterr().out


def test_a_second_ctrl_c_does_not_wait_for_the_step(monkeypatch):
    monkeypatch.setattr(signals, "_ECHO_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        signalled("step", 6, times=2).fit("run")
    tiny.trainer().fit("run", resume=True)
    tiny.trainer().fit("unbroken")
    assert outcome("run") == outcome("unbroken")
