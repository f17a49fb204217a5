"""`python -m harness.requirements`: status 0 if this Python has what requirements.txt lists, and can start ranks.

It imports instead of asking pip, which a distribution's Python may lack, or have too old, or refuse to run.
"""

import importlib
import importlib.metadata
import os
import re
import shutil
import sys
from pathlib import Path

_MODULES = {"pillow": "PIL", "mpi4py": "mpi4py.MPI"}


def _numbers(version: str) -> list[int]:
    return [*map(int, re.findall(r"\d+", version)), 0, 0][:3]


def missing(requirements: str) -> list[str]:
    lacking = []
    for name, least in re.findall(r"^([\w.-]+)(?:>=([\d.]+))?", requirements, re.MULTILINE):
        if name == "mpich":  # Any MPI will do.
            if not shutil.which(
                "mpirun", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            ):
                lacking.append("mpirun")
            continue
        try:
            importlib.import_module(_MODULES.get(name, name.replace("-", "_")))
            if _numbers(importlib.metadata.version(name)) < _numbers(least):
                lacking.append(f"{name}>={least}")
        except (ImportError, RuntimeError):  # The second is mpi4py's word for having no library.
            lacking.append(name)
    return lacking


if __name__ == "__main__":
    names = missing((Path(__file__).parents[1] / "requirements.txt").read_text())
    sys.exit(f"{sys.executable} lacks {', '.join(names)}" if names else 0)
