import io
import shutil
import tarfile
import zipfile

import pytest

from minitrain.course.harness import submission as module
from minitrain.course.harness.manifest import CourseError
from minitrain.course.harness.submission import read_submission

WANTED = "minitrain/parallel/zero3.py"


def folder_of(tmp_path, files):
    for name, text in files.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(text)
    return tmp_path / "in"


@pytest.mark.parametrize("packing", [None, "zip", "gztar"])
@pytest.mark.parametrize("name", [WANTED, f"ana/minitrain/{WANTED}", "zero3.py", "parallel/zero3.py"])
def test_the_graded_file_is_found_among_its_namesakes(name, packing, tmp_path):
    namesakes = ["minitrain/zero3.py", f"env/lib/site-packages/{WANTED}", f".github/grader/{WANTED}"]
    path = folder_of(tmp_path, {name: "mine", "conftest.py": ""} | dict.fromkeys(namesakes, "other"))
    if packing:
        path = tmp_path / shutil.make_archive("handin", packing, path)
    assert read_submission([path], [WANTED]) == {WANTED: b"mine"}


def test_a_lone_file_is_a_submission(tmp_path):
    assert read_submission([folder_of(tmp_path, {"zero3.py": "mine"}) / "zero3.py"], [WANTED]) == {
        WANTED: b"mine"
    }


@pytest.mark.parametrize(
    "name", ["erin_1005_88231_zero3.py", "erin_LATE_1005_88231_zero3-2.py", "zero3 (1).py", "zero3-1.py"]
)
def test_a_file_that_canvas_or_a_browser_renamed_is_found(name, tmp_path):
    path = folder_of(tmp_path, {name: "mine", "tests/test_zero3.py": "other", "old_zero3.py": "other"})
    assert read_submission([path], [WANTED]) == read_submission([path / name], [WANTED]) == {WANTED: b"mine"}
    (path / "zero3.py").write_text("the very name")
    assert read_submission([path], [WANTED]) == {WANTED: b"the very name"}


def test_two_equally_good_copies_are_refused(tmp_path):
    with pytest.raises(CourseError, match="holds both"):
        read_submission([folder_of(tmp_path, {f"a/{WANTED}": "1", f"b/{WANTED}": "2"})], [WANTED])


@pytest.mark.parametrize("packing", [None, "tar"])
def test_a_link_is_not_followed(packing, tmp_path):
    path = folder_of(tmp_path, {"answer.txt": "solution"})
    (path / "zero3.py").symlink_to(path / "answer.txt")
    with pytest.raises(CourseError, match="none of the graded files"):
        read_submission(
            [tmp_path / shutil.make_archive("handin", packing, path) if packing else path], [WANTED]
        )


@pytest.mark.parametrize("name", ["../zero3.py", "/zero3.py", "a\\..\\..\\zero3.py"])
def test_a_member_outside_the_archive_is_refused(name, tmp_path):
    with tarfile.open(tmp_path / "handin.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(CourseError, match="outside the archive"):
        read_submission([tmp_path / "handin.tar"], [WANTED])


@pytest.mark.parametrize(("name", "size"), [(WANTED, module.FILE_BYTES + 1), ("padding", 3_000_001)])
def test_sizes_are_limited(name, size, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "ARCHIVE_BYTES", 3_000_000)
    with zipfile.ZipFile(tmp_path / "handin.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(size))
    with pytest.raises(CourseError, match=r"larger than the limit|unpacks to more than"):
        read_submission([tmp_path / "handin.zip"], [WANTED])


@pytest.mark.parametrize("packing", ["zip", "gztar"])
def test_a_damaged_archive_gives_the_file_or_a_refusal(packing, tmp_path):
    path = tmp_path / shutil.make_archive("handin", packing, folder_of(tmp_path, {WANTED: "mine\n" * 50}))
    whole, refusals = path.read_bytes(), 0
    for at in range(0, len(whole), 3):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            try:
                assert read_submission([path], [WANTED]) == {WANTED: b"mine\n" * 50}
            except CourseError:
                refusals += 1
    assert refusals > len(whole) // 6
