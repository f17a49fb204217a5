"""Every bug of the gallery can be planted, and is found where it lies."""

import json
import re
from pathlib import Path

import pytest

from minitrain.cli.main import main
from minitrain.course.gallery.hunts import GALLERY, commands, evidence, hunt_files, run_in
from minitrain.course.output import write_folder


def of_tools(*tools):
    return [pytest.param(bug, id=str(n)) for n, bug in enumerate(GALLERY, start=1) if bug.tool in tools]


def test_every_bug_is_a_few_lines_that_compile_and_no_hunt_tells_its_answer():
    assert len(of_tools("check")) >= 12
    for bug in GALLERY:
        broken, sound = hunt_files(bug), hunt_files(bug, planted=False)
        (changed,) = (name for name in sound if sound[name] != broken[name])
        compile(broken[changed], changed, "exec")
        assert changed.split("/")[1] in ("engine", "parallel", "nn", "comm")  # As its README says.
        assert len(set(broken[changed].split(b"\n")) ^ set(sound[changed].split(b"\n"))) < 10
        assert not any(
            bug.report.encode() in text or bug.description.encode() in text for text in broken.values()
        )


def test_the_command_lists_writes_and_answers(capsys):
    assert main(["course", "hunt"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == len(GALLERY)
    assert main(["course", "hunt", "4"]) == 0
    assert GALLERY[3].symptom in Path("hunt-4/README.md").read_text()
    assert (
        main(["course", "hunt", "4"])
        == main(["course", "hunt", "0"])
        == main(["course", "hunt", "--answer"])
        == 2
    )
    capsys.readouterr()
    assert main(["course", "hunt", "3", "--answer"]) == 0
    assert "-        self.gradients.fill(0)\n+        (self.gradients if" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("bug", of_tools("check", "guards"))
def test_a_bug_is_located(bug):
    said = evidence(bug)
    assert bug.shows and all(re.search(pattern, said) for pattern in bug.shows), said


@pytest.mark.slow
@pytest.mark.parametrize("bug", of_tools("meter"))
def test_the_meter_shows_the_leak(bug):
    peaks = []
    for planted in (True, False):
        write_folder(folder := Path(str(planted)), hunt_files(bug, planted=planted))
        assert run_in(folder, commands(bug)["spread"] + " --steps 2").returncode == 0
        peaks.append(json.loads((folder / "runs/spread/summary.json").read_text()))
    assert peaks[0]["weights_sha256"] == peaks[1]["weights_sha256"]
    assert (
        peaks[0]["memory_bytes"][0]["peak"] > peaks[1]["memory_bytes"][0]["peak"] + 4 * 4 * 512 * 512
    )  # At least four more layers' weights.
