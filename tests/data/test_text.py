"""What a text is read as: its windows and its fingerprint, or a refusal."""

from pathlib import Path

import numpy as np
import pytest

from minitrain.errors import UsageError
from tests.data.texts import TEXT, TOKENS, load, read_back


def test_windows_and_the_split():
    np.save("tokens.npy", TOKENS)
    text = load("tokens.npy")
    assert (len(text.train), len(text.test), text.vocabulary) == (24, 2, 64801)  # Of 98 and 11 tokens.
    for windows, index, start in [(text.train, 0, 0), (text.train, 23, 92), (text.test, 1, 102)]:
        x, y = windows[index]
        assert x.dtype == y.dtype == np.int64
        assert (x.tolist(), y.tolist()) == (TOKENS[start:][:4].tolist(), TOKENS[start + 1 :][:4].tolist())
    with pytest.raises(IndexError):
        text.train[24]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_text_as_editors_save_it(encoding, newline):
    Path("text.txt").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    text = load("text.txt")
    assert text.characters == "".join(sorted(set(TEXT)))
    assert read_back(text, text.train) == TEXT[:100]
    assert read_back(text, text.test) == TEXT[102:110]


def test_a_folder_is_its_files_in_order():
    Path("set/b/.git").mkdir(parents=True)
    for name, content in {"c.md": TEXT[60:], "a.txt": TEXT[:9], "b/z": TEXT[9:60], "b/empty": ""}.items():
        Path("set", name).write_text(content, encoding="utf-8")
    Path("set/.DS_Store").write_bytes(b"\xff\0")
    Path("set/b/.git/index").write_bytes(b"\xff\0")
    Path("whole.txt").write_text(TEXT, encoding="utf-8")
    assert load("set").fingerprint == load("whole.txt").fingerprint


def test_the_fingerprint_follows_every_change():
    prints = set()
    for train, test in [
        ("ababab", "bababa"),
        ("acacac", "cacaca"),
        ("abababb", "ababa"),
        ("ababab", "bababb"),
    ]:
        Path("train.txt").write_text(train)
        Path("test.txt").write_text(test)
        prints.add(load("train.txt", "test.txt").fingerprint)
    assert len(prints) == 4


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "Phænomena".encode("latin-1"), "not UTF-8 text: it has byte 0xe6 in line 1"),
        ("a.txt", TEXT.encode("utf-16"), "not UTF-8 text"),
        ("a.txt", "plain words".encode("utf-16-le"), "not UTF-8 text: it has zero bytes"),
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf", "is empty"),
        (
            "a.txt",
            b"abcde",
            "too short: it gives 4 tokens to train on, and one window at --context 4 takes 5",
        ),
        ("a.bin", b"", "is empty"),
        ("a.bin", bytes(101), "odd number of bytes"),
        (
            "a.bin",
            np.array([20240520] + [1] * 300, "<i4").tobytes(),
            "does not hold the 1 tokens that its header claims",
        ),
        ("a.npy", b"plain words", "not a whole .npy file"),
        ("a.npy", np.zeros((9, 9), int), r"one row of integer tokens, not int64 values of shape \(9, 9\)"),
        ("a.npy", np.zeros(99), "not float64 values"),
        ("a.npy", np.array([{}] * 99), "not a whole .npy file"),
        ("a.npy", np.zeros(0, int), "too short"),
        ("a.npy", np.array([1] * 99 + [-100]), "token -100, at position 99, is outside the vocabulary"),
        ("a.npy", np.array([2**63] * 99, np.uint64), f"token {2**63}, at position 0, is outside"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_file_and_the_cause(name, content, cause):
    Path(name).write_bytes(content) if isinstance(content, bytes) else np.save(name, content)
    with pytest.raises(UsageError, match=f"{name}.*{cause}"):
        load(name)


def test_other_refusals():
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    Path("short.txt").write_text("of")
    for folder in ("empty", "set"):
        Path(folder).mkdir()
    np.save("set/tokens.npy", TOKENS)
    Path("set/notes.txt").write_text("notes")
    Path("cut.npy").write_bytes(Path("set/tokens.npy").read_bytes()[:-8])
    for arguments, cause in {
        ("mnist",): "neither a file, a folder nor a text's name",
        ("empty",): "holds no text",
        ("set",): "tokens.npy holds tokens but .*notes.txt holds text|notes.txt holds text but",
        ("cut.npy",): "not a whole .npy file",
        ("text.txt", "set/tokens.npy"): "both be text, both be tokens",
        ("text.txt", "short.txt"): "short.txt is too short: it gives 2 tokens to test on",
    }.items():
        with pytest.raises(UsageError, match=cause):
            load(*arguments)
