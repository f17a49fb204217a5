"""The manual's commands and programs run as written, and its links lead somewhere.

Blocks fenced as `sh` or `python` are run. One that needs a download, a cluster, another framework or the
reader's own files is fenced as `bash` or `py`, which look the same.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from minitrain.cli.common.flags import add_training_flags
from minitrain.comm.supervision.spawn import run_ranks
from tests.ranks import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# tests/course builds the assignment whose files the first shows, and tests/report runs the tours of the second.
RUN_ELSEWHERE = ("assignments.md", "reports.md")


def blocks(page, language):
    if page.name in RUN_ELSEWHERE:
        return []
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "sh") or blocks(page, "python")],
    ids=lambda path: path.name,
)
def test_commands_and_programs(page):
    """A page's commands in one shell, and then its programs as one. Not `make`: see test_install.py."""
    lines = [
        line
        for block in blocks(page, "sh")
        for line in block.splitlines()
        if not line.startswith(("make ", "source "))
    ]
    if program := "\n".join(blocks(page, "python")):
        Path("program.py").write_text(program)
        ranks = {"mesh.md": 4, "api.md": 2, "own-loop.md": 2}.get(page.name)
        lines.append(f"mpirun -n {ranks} python program.py" if ranks else "python program.py")
    Path("examples").symlink_to(ROOT / "examples")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    shell = subprocess.run(
        ["bash", "-euxc", "\n".join(lines)], env=env, capture_output=True, text=True, timeout=900
    )
    assert shell.returncode == 0, shell.stdout[-2000:] + shell.stderr[-2000:]


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples_learn(example):
    if example.name == "against_pytorch.py":
        pytest.skip("it needs PyTorch, so `make test-pytorch` runs it")
    job = run_ranks(2, [example], timeout=300)
    assert job.returncode == 0, job.stderr
    assert float(re.findall(r"(?:Test Acc:|accuracy) ([\d.]+)", job.stdout)[-1]) > 0.85


def anchors(page):
    """As GitHub makes them of the headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_reading_order_has_about_the_right_line_counts():
    rows = re.findall(r"\]\((\S+)\) \| (\d+) \|", (ROOT / "docs/reading.md").read_text())
    assert len(rows) > 20
    for path, lines in rows:
        assert len((ROOT / "docs" / path).read_text().splitlines()) == pytest.approx(int(lines), abs=15), path


def test_every_training_flag_is_documented():
    parser = argparse.ArgumentParser(add_help=False)
    add_training_flags(parser)
    flags = {flag for flag in re.findall(r"--[\w-]+", parser.format_usage()) if not flag.startswith("--no-")}
    assert flags - set(re.findall(r"--[\w-]+", (ROOT / "docs/command-line.md").read_text())) == set()
