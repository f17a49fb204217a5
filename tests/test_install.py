"""The built wheel holds everything that the package reads at run time."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from minitrain.comm.supervision.spawn import run_ranks
from tests.ranks import ROOT

pytestmark = pytest.mark.slow


def test_the_wheel_works_without_the_source_tree():
    leftovers = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__", "ruff.toml")
    for name in ("minitrain", "assignments"):
        shutil.copytree(ROOT / name, Path("source", name), ignore=leftovers)
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source"]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        wheel.extractall("installed")
        packed = set(wheel.namelist())
    sources = {
        str(path.relative_to("source")) for path in Path("source/minitrain").rglob("*") if path.is_file()
    }
    assert sources - packed == set()

    env = {"PYTHONPATH": str(Path("installed").resolve())}
    where = run_ranks(1, ["-c", "import minitrain; print(minitrain.__file__)"], env=env, timeout=120)
    assert where.stdout.startswith(env["PYTHONPATH"])
    for ranks, arguments, expected in [
        (4, "-m minitrain.zero3 --steps 5", "Test Acc"),
        (1, "-m minitrain course list", "ZeRO-3"),
    ]:
        job = run_ranks(ranks, arguments.split(), env=env, timeout=300)
        assert job.returncode == 0 and expected in job.stdout, job.stderr


@pytest.mark.parametrize(("package", "broken"), [("safetensors", "0.4.0"), ("tensorboard", "2.16.2")])
def test_the_lower_bounds_leave_out_versions_that_fail(package, broken):
    bound = re.search(rf"\b{package}(>=\S+)", (Path(__file__).parents[1] / "setup.cfg").read_text())[1]
    assert broken not in SpecifierSet(bound)
