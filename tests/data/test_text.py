"""Text and tokens, as users have them on disk."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import psutil
import pytest

from minitrain.data.text import shakespeare
from minitrain.data.text.loading import load_text
from minitrain.data.text.tokenizing import Characters
from minitrain.errors import UsageError

TEXT = "Phænomena of Light,\nand 𝄞 of Colours.\n" * 3
TOKENS = np.arange(109) * 600


def load(source, test=None, context=4, **known):
    return load_text(source, test, context, **known)


def read_back(text, windows):
    return Characters(text.characters).decode(np.concatenate([x for x, _ in windows]))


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


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i4", ">i8", "<u8"])
def test_tokens_are_the_same_in_any_type(dtype):
    np.save("tokens.npy", TOKENS.astype(dtype))
    TOKENS.astype("<u2").tofile("tokens.bin")
    one, other = load("tokens.npy"), load("tokens.bin")
    assert one.fingerprint == other.fingerprint
    np.testing.assert_array_equal(list(one.train), list(other.train))


def test_a_folder_of_nanogpt_s():
    Path("set").mkdir()
    Path("set/input.txt").write_text("ignored")
    TOKENS[:100].astype("<u2").tofile("set/train.bin")
    TOKENS[100:].astype("<u2").tofile("set/val.bin")
    text = load("set")
    assert (len(text.train), len(text.test), text.vocabulary, text.characters) == (24, 2, 64801, None)
    assert text.test[0][0][0] == TOKENS[100]
    assert (
        load("set/train.bin", "set/val.bin").fingerprint == load("set", "set").fingerprint == text.fingerprint
    )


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


def test_with_a_test_set_all_of_the_data_trains():
    Path("train.txt").write_text("abcdabcda")
    Path("test.txt").write_text("dcbaZ")
    text = load("train.txt", "test.txt")
    assert (text.characters, text.test_source) == ("Zabcd", str(Path("test.txt").absolute()))
    assert (read_back(text, text.train), read_back(text, text.test)) == ("abcdabcd", "dcba")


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


def test_a_token_file_does_not_become_resident():
    size = 1 << 27
    with open("large.bin", "wb") as file:
        file.truncate(size)
    before = psutil.Process().memory_info().rss
    text = load("large.bin", context=1 << 16)
    assert sum(len(x) for x, _ in text.train) > 0.89 * size / 2
    assert psutil.Process().memory_info().rss - before < size / 4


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


@pytest.fixture
def mirror(monkeypatch):
    """A server on this machine, with a stand-in for Tiny Shakespeare."""
    Path("mirror").mkdir()
    monkeypatch.setattr(shakespeare, "SHA256", hashlib.sha256(TEXT.encode()).hexdigest())
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="mirror")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("MINITRAIN_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("MINITRAIN_DATA", "home")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield Path("mirror")
        server.shutdown()


@pytest.mark.parametrize("name", ["input.txt", "tinyshakespeare.txt"])
def test_shakespeare_is_downloaded_once(mirror, name):
    (mirror / name).write_bytes(TEXT.encode())
    first = load("shakespeare")
    (mirror / name).unlink()
    assert (load("shakespeare").fingerprint, first.source) == (first.fingerprint, "shakespeare")
    assert [path.name for path in Path("home").iterdir() if path.suffix != ".lock"] == ["tinyshakespeare.txt"]


def test_a_wrong_shakespeare_is_neither_kept_nor_replaced(mirror):
    (mirror / "input.txt").write_text("Please sign in")
    with pytest.raises(UsageError, match=r"HTTP 404.*wrong checksum.*--data opticks"):
        load("shakespeare")
    assert {path.suffix for path in Path("home").iterdir()} <= {".lock"}
    Path("home/tinyshakespeare.txt").write_text("my own edition")
    with pytest.raises(UsageError, match="its checksum differs"):
        load("shakespeare")
    assert Path("home/tinyshakespeare.txt").read_text() == "my own edition"
