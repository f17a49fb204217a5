"""What Gradescope, Autolab and GitHub Actions each need. A bundle holds a clean starter, and no solution."""

import io
import math
import tarfile
import time
import zipfile
from pathlib import Path

from minitrain.course.harness.manifest import Assignment
from minitrain.course.output import render, write_file, write_folder
from minitrain.course.starter import Files, grader_files, starter_files

PLATFORMS = ("gradescope", "autolab", "github", "classroom")  # The last two are the same.


def write_bundle(assignment: Assignment, platform: str, out: Path, seed: int) -> None:
    starter = starter_files(assignment)
    grader = grader_files(assignment, starter, hidden=platform in ("gradescope", "autolab"))
    if platform == "gradescope":
        scripts = {name: render(f"gradescope-{name}", seed=seed) for name in ("setup.sh", "run_autograder")}
        write_file(out, _zip(scripts | _inside("grader", grader)))
    elif platform == "autolab":
        makefile = render("autolab-Makefile", seed=seed)
        write_folder(out, {"autograde-Makefile": makefile, "autograde.tar": _tar(_inside("grader", grader))})
    else:
        minutes = math.ceil(assignment.task_seconds / 60) + 1
        tasks = [task for task in assignment.tasks if not task.is_hidden]  # Students can read all of this.
        workflow = render("classroom.yml", tasks=tasks, seed=seed, minutes=minutes)
        # The repository's own tests are the student's to edit, so the workflow has a second copy.
        grading = {".github/workflows/classroom.yml": workflow} | _inside(".github/grader", grader)
        write_folder(out, starter | grading)


def _inside(folder: str, files: Files) -> Files:
    return {f"{folder}/{name}": content for name, content in files.items()}


def _zip(files: Files) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in files.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = (0o100755 if content.startswith(b"#!") else 0o100644) << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _tar(files: Files) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), int(time.time())
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()
