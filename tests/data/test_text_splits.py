"""Which of a folder's texts train, and which test."""

from pathlib import Path

import pytest

from tests.data.texts import TOKENS, load, read_back


def test_with_a_test_set_all_of_the_data_trains():
    Path("train.txt").write_text("abcdabcda")
    Path("test.txt").write_text("dcbaZ")
    text = load("train.txt", "test.txt")
    assert (text.characters, text.test_source) == ("Zabcd", str(Path("test.txt").absolute()))
    assert (read_back(text, text.train), read_back(text, text.test)) == ("abcdabcd", "dcba")


@pytest.mark.parametrize("test", ["books/held", "books/held/test.txt", "link/held", "books/out.txt"])
def test_a_test_set_inside_the_folder_is_not_trained_on(test):
    Path("books/held").mkdir(parents=True)
    Path("link").symlink_to("books")
    Path("books/train.txt").write_text("abcdefghi")
    Path("outside.txt").write_text("ZYXWV")
    if test == "books/out.txt":
        Path(test).symlink_to("../outside.txt")
    else:
        Path("outside.txt").rename("books/held/test.txt")
    text = load("books", test)
    assert (read_back(text, text.train), read_back(text, text.test)) == ("abcdefgh", "ZYXW")


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


A, B, C = "a" * 9, "b" * 9, "c" * 9


@pytest.mark.parametrize(
    ("files", "source", "train", "test"),
    [
        ({"train.txt": A, "test.txt": B, "all.txt": A + B}, "", "a", "b"),
        ({"train.txt": A, "test.txt": B}, "train.txt", "a", "b"),
        ({"wiki.train.raw": A, "wiki.valid.raw": C, "wiki.test.raw": B}, "", "a", "b"),
        ({"en/Train/1.txt": A, "en/Train/2.txt": C, "en/val/1.txt": B}, "", "ac", "b"),
        ({"train/1.txt": A, "validation/1.txt": B}, "train", "a", "b"),
        ({"train-01.txt": A, "train-02.txt": C, "test-01.txt": B}, "", "ac", "b"),
        ({"one.txt": A, "two.txt": C, "test.txt": B}, "", "ac", "b"),
        ({"night_train.txt": A, "the_test.txt": B, "z.json": C * 9}, "", "abc", "c"),
        ({"a.txt": A * 9, "runs/1/config.json": B, "runs/1/metrics.jsonl": C}, "", "a", "a"),
    ],
)
def test_split_names_mean_what_they_mean_for_images(files, source, train, test):
    write({f"set/{name}": content for name, content in files.items()})
    text = load(f"set/{source}")
    assert (set(read_back(text, text.train)), set(read_back(text, text.test))) == (set(train), set(test))
    assert ("not used" in text.description) == ("all.txt" in files or "wiki.valid.raw" in files)


def test_a_token_file_named_validation_is_the_test_set():
    TOKENS[:100].astype("<u2").tofile("train.bin")
    TOKENS[100:].astype("<u2").tofile("validation.bin")
    assert load(".").test[0][0].tolist() == TOKENS[100:104].tolist()


def test_a_run_that_trained_on_every_file_of_its_folder_keeps_its_data():
    write({"set/train.txt": A * 3, "set/test.txt": B * 3, "joined.txt": B * 3 + A * 3})
    older, newer = load("joined.txt").fingerprint, load("set").fingerprint
    assert older != newer
    assert [load("set", resumed_fingerprint=saved).fingerprint for saved in (older, newer)] == [older, newer]
    Path("joined.txt").rename("joined.jsonl")
    assert load("joined.jsonl", resumed_fingerprint=older).fingerprint == older
