"""Downloads from Canvas and Moodle: one row for each student, with the id that the platform imports."""

import csv
import io
import zipfile
from pathlib import Path

import pytest

from minitrain.course.harness.submission import read_submission
from minitrain.course.students import by_student

SGD = "minitrain/optim/sgd.py"
JANE = "Jane Doe_501_assignsubmission_file_"


def zipped(content):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(SGD, content)
    return packed.getvalue()


def download(files):
    for name, content in files.items():
        Path("class", name).parent.mkdir(parents=True, exist_ok=True)
        Path("class", name).write_bytes(content)
    return sorted(Path("class").iterdir())


def rows(path):
    return list(csv.reader(Path(path).read_text().splitlines()))


@pytest.mark.parametrize(
    ("names", "who"),
    [
        ([f"{JANE}/handin.zip", f"{JANE}/writeup.pdf"], ("Jane Doe", "501", None)),
        ([f"{JANE[:-1]}/sgd.py"], ("Jane Doe", "501", None)),
        ([f"{JANE}sgd.py", f"{JANE}notes.pdf"], ("Jane Doe", "501", None)),
        (
            [f"{JANE}handin.zip", "Jane Doe_501_assignsubmission_onlinetext_/a.html"],
            ("Jane Doe", "501", None),
        ),
        (["erin_1005_1_writeup.pdf", "erin_1005_2_handin.zip"], ("erin", "1005", False)),
        (["erin_LATE_1005_1_handin.zip", "erin_LATE_1005_2_handin-1.zip"], ("erin", "1005", True)),
    ],
)
def test_a_students_files_are_one_submission(names, who):
    paths = download({name: zipped(b"mine") if name.endswith(".zip") else b"mine" for name in names})
    (student,) = by_student(paths)
    assert (student.name, student.id, student.is_late) == who
    assert read_submission(student.paths, [SGD]) == {SGD: b"mine"}


def test_names_that_only_look_like_canvass_stay_apart():
    assert len(by_student(download({"hw_3_2025_ana.zip": b"", "hw_3_2025_bo.zip": b""}))) == 2


def test_a_folders_own_files_come_before_an_old_archive_in_it():
    download({SGD: b"new", "handin.zip": zipped(b"old")})
    assert read_submission([Path("class")], [SGD]) == {SGD: b"new"}


@pytest.mark.slow
def test_a_whole_download_gives_what_each_platform_imports(course, starter, capsys):
    right = zipped((starter(3, True) / SGD).read_bytes())
    download(
        {
            "=Jo\x1b[2J_502_assignsubmission_file_/handin.zip": right,
            "erin_LATE_1005_1_handin.zip": right,
            "erin_LATE_1005_2_writeup.pdf": b"%PDF",
            "femi_1006_3_\x1b[2J.zip": b"damaged",
        }
    )
    assert course("grade", 3, "class", "--task=sgd") == 0
    jo = "'=Jo\\x1b[2J"
    assert [[row[2], *row[4:]] for row in rows("gradebook.csv")[1:]] == [
        ["15", jo, "502", ""],
        ["15", "erin", "1005", "yes"],
        ["0", "femi", "1006", "no"],
    ]
    assert rows("gradebook-results/canvas.csv")[1:] == [["erin", "1005", "", "", "", "15"]]
    assert rows("gradebook-results/moodle.csv")[1:] == [["Participant 502", jo, "15", "-"]]
    written = [path.read_text() for path in [Path("gradebook.csv"), *Path("gradebook-results").rglob("*.*")]]
    assert "\x1b" not in "".join([*written, capsys.readouterr().out])
