"""The program that mpirun starts: `python -m harness.ranks FOLDER FILE TEST…`.

Starting ranks costs far more than testing them, so one job runs all of a file's tests, and smaller groups are
split off it. Each rank leaves a file in FOLDER for each test that it passed or failed.
"""

import runpy
import sys
from os import _exit  # Taken before a Communicator wraps it to print a complaint.
from pathlib import Path
from typing import Any

from .failures import ROOT, explain, require_own_code
from .manifest import read_assignment


def run_tests(folder: Path, file: str, names: list[str]) -> None:
    from minitrain.comm import Communicator

    sys.path.insert(0, str(Path(file).parent))
    module = runpy.run_path(file)
    assignment = read_assignment(ROOT)
    world = Communicator(module[names[0]].collectives, timeout=assignment.task_seconds)
    for name in names:
        test = module[name]
        world.collectives = test.collectives  # For the groups that are split off.
        for size in test.sizes:
            comm = world.split(int(world.rank < size))
            comm.guard.timeout = assignment.wait_seconds
            if world.rank < size:
                _run(test, comm, folder / f"{name}.{world.rank}.failed")
        (folder / f"{name}.{world.rank}.passed").touch()
        world.barrier()


def _run(test: Any, comm: Any, failure: Path) -> None:
    try:
        test(comm)
        comm.barrier()  # Meets any collective that only some ranks went on to.
        require_own_code()
    except BaseException as error:
        draft = failure.with_suffix(".draft")
        draft.write_text(f"On rank {comm.rank} of {comm.size}: {explain(error)}", encoding="utf-8")
        draft.rename(failure)
        sys.stdout.flush()
        _exit(1)  # mpirun then ends the other ranks, which may be waiting for this one.


if __name__ == "__main__":
    run_tests(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
