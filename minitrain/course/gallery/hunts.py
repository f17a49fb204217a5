"""A hunt is a copy of minitrain with one of the gallery's bugs in it, and a page that tells only the symptom."""

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from minitrain.comm.supervision.spawn import find_mpirun, finish, start_command
from minitrain.course.blanking import edited
from minitrain.course.gallery import of_data, of_meshes
from minitrain.course.gallery.bug import ROWS_FILE, Bug
from minitrain.course.output import render, write_folder
from minitrain.course.starter_sources import PACKAGE
from minitrain.errors import UsageError

# Hunt 1 is the first. Those that need no more than ZeRO come before those that need a mesh.
GALLERY = (
    of_data.UPDATES_A_COPY,
    of_data.STALE_WEIGHTS,
    of_data.DIRTY_BUFFER,
    of_data.MEAN_OF_MEANS,
    of_data.OTHER_MASKS,
    of_data.HANG,
    of_data.STRAGGLER,
    of_data.LEAK,
    of_meshes.PART_OF_THE_NORM,
    of_meshes.DRIFTING_NORMS,
    of_meshes.SCALED_AT_EACH_STAGE,
    of_meshes.UNTIED,
    of_meshes.RESCALED_TOTAL,
    of_meshes.NOT_SUMMED_OVER_TOKENS,
    of_meshes.RING_STANDS_STILL,
    of_meshes.SHIFTED_AFTER_THE_CUT,
    of_meshes.OWN_TOKEN_COUNTS,
    of_meshes.MEMORY_ORDER,
    of_meshes.DOUBLED_EXPERTS,
)
_LEFT_OUT = {"course", "oracles", "__pycache__"}  # The first has the answers.
_RUN = "--steps 20 --test-samples 100 --overwrite --out"


def numbered(number: int) -> Bug:
    if not 1 <= number <= len(GALLERY):
        raise UsageError(f"the hunts are numbered from 1 to {len(GALLERY)}, so there is no hunt {number}")
    return GALLERY[number - 1]


def commands(bug: Bug) -> dict[str, str]:
    """To be run in the hunt's folder."""
    flags = f"{bug.model} {bug.mesh}".strip()
    return {
        "alone": f"python -m minitrain.ddp {bug.model} {_RUN} runs/alone",
        "spread": f"mpirun -n {bug.ranks} python -m minitrain.{bug.stage} {flags} {_RUN} runs/spread",
        "check": f"python -m minitrain check --ranks {bug.ranks} --stage {bug.stage} {flags}",
    }


def hunt_files(bug: Bug, *, planted: bool = True) -> dict[str, bytes]:
    """Everything in the hunt's folder, by path."""
    paths = (path.relative_to(PACKAGE) for path in sorted(PACKAGE.rglob("*")) if path.is_file())
    files = {
        f"minitrain/{path.as_posix()}": (PACKAGE / path).read_bytes()
        for path in paths
        if _LEFT_OUT.isdisjoint(path.parts)
    }
    for place, (right, wrong) in bug.edits.items() if planted else ():
        file, function = f"minitrain/{place}".split("::")
        files[file] = edited(files[file].decode(), function, right, wrong).encode()
    if ROWS_FILE in bug.model:
        rows = ({"prompt": f"Count to {n % 13 + 1}:", "completion": _counted(n % 13 + 1)} for n in range(200))
        files[ROWS_FILE] = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    number = GALLERY.index(bug) + 1
    return files | {"README.md": render("hunt-README.md", number=number, bug=bug, **commands(bug))}


def run_in(folder: Path, command: str) -> subprocess.CompletedProcess[str]:
    """One of the `commands`, with this environment's Python and mpirun."""
    programs = {"python": sys.executable, "mpirun": find_mpirun()}
    words = [programs.get(word, word) for word in shlex.split(command)]
    return finish(start_command(words, folder=folder), timeout=None)


def evidence(bug: Bug) -> str:
    """What the check prints for a bug that it finds, and otherwise what training prints. It never names the bug."""
    with tempfile.TemporaryDirectory(prefix="minitrain-hunt-") as folder:
        write_folder(Path(folder), hunt_files(bug))
        job = run_in(Path(folder), commands(bug)["check" if bug.tool == "check" else "spread"])
        return (job.stdout + job.stderr).replace(f"{Path(folder).resolve()}/", "")


def _counted(last: int) -> str:
    return "".join(f" {number}" for number in range(1, last + 1))
