"""Text and tokens, as users have them on disk."""

import hashlib
import io
import os
import pickle
import re
import struct
import threading
import zlib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import psutil
import pytest

from minitrain.cli.main import main
from minitrain.cli.train import main as train_main
from minitrain.data.text import corpus, shakespeare
from minitrain.data.text.loading import load_text
from minitrain.data.text.tokenizing import Characters
from minitrain.errors import RunError, UsageError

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


RANDOM = np.random.default_rng(0).integers(0, 50_000, 600)


def with_llm_c_header(magic, dtype):
    return np.pad([magic, 1, len(RANDOM)], (0, 253)).astype("<i4").tobytes() + RANDOM.astype(dtype).tobytes()


def as_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        as_npy(RANDOM),
        with_llm_c_header(20240520, "<u2"),
        with_llm_c_header(20240801, "<u4"),
        b"LITPKDS" + struct.pack("<QBQ", 1, 4, len(RANDOM)) + RANDOM.astype("<i4").tobytes(),
    ],
    ids=["npy", "llm.c-16", "llm.c-32", "lit-gpt"],
)
def test_a_header_says_the_type_whatever_the_name(content):
    Path("tokens.bin").write_bytes(content)
    assert load("tokens.bin").train.tokens[:].tolist() == RANDOM.tolist()
    with pytest.raises(UsageError, match="leave out --token-type uint8"):
        load("tokens.bin", token_type="uint8")


@pytest.mark.parametrize(
    ("tokens", "dtype"),
    [(RANDOM, "uint32"), (RANDOM * 5, "int32"), (RANDOM % 65, "int64"), (RANDOM % 65, "uint8")],
)
def test_bare_tokens_of_another_type_need_the_flag(tokens, dtype):
    tokens.astype(dtype).tofile("tokens.bin")
    with pytest.raises(UsageError, match=r"does not look like uint16.*--token-type"):
        load("tokens.bin")
    assert load("tokens.bin", token_type=dtype).train.tokens[:].tolist() == tokens.tolist()


@pytest.mark.parametrize("vocabulary", [2, 65, 256, 300, 50_000])
def test_bare_uint16_needs_no_flag(vocabulary):
    (RANDOM % vocabulary).astype("<u2").tofile("tokens.bin")
    assert load("tokens.bin").train.tokens[:].tolist() == (RANDOM % vocabulary).tolist()


@pytest.mark.parametrize("change", ["rewritten", "shortened", "removed"])
def test_a_token_file_that_changes_ends_the_run(change):
    np.save("tokens.npy", TOKENS)
    os.utime("tokens.npy", (0, 0))  # File clocks are coarse.
    text = load("tokens.npy")
    np.save("tokens.npy", TOKENS[::-1] if change == "rewritten" else TOKENS[:3])
    if change == "removed":
        os.remove("tokens.npy")
    with pytest.raises(RunError, match=r"tokens\.npy was changed or removed during the run"):
        text.train[20]


def test_nanogpt_s_characters_are_only_for_a_model_of_the_same():
    (np.arange(99) % 3).astype("<u2").tofile("train.bin")
    meta = {"vocab_size": 3, "itos": dict(enumerate("abc")), "stoi": {"a": 0, "b": 1, "c": 2}}
    Path("meta.pkl").write_bytes(pickle.dumps(meta))
    assert (
        load(".").vocabulary == load(".", vocabulary=3, tokenizer=lambda: Characters("abc")).vocabulary == 3
    )
    for characters in ("abd", "abcd"):
        with pytest.raises(UsageError, match=r"numbers the 3 characters in the meta\.pkl"):
            load(".", vocabulary=len(characters), tokenizer=partial(Characters, characters))


class Words:
    """Like SentencePiece, it puts a space before a text. A token may span a space or a punctuation mark."""

    longest = 0

    def encode(self, text):
        self.longest = max(self.longest, len(text))
        words = re.findall(r"<\|end\|>| of the| ?\w{1,4}|\s+|.", " " + text)
        return np.array([zlib.crc32(word.encode()) % 9999 for word in words])


def test_a_text_in_pieces_has_the_tokens_of_the_whole(monkeypatch):
    monkeypatch.setattr(corpus, "PIECE", 600)
    text = corpus.OPTICKS.read_text(encoding="utf-8")[:60_000].replace(",", "<|end|>")
    Path("text.txt").write_text(text, encoding="utf-8")
    tokenizer = Words()
    tokens = load("text.txt", vocabulary=9999, tokenizer=lambda: tokenizer).train.tokens
    assert tokenizer.longest < 3_000
    assert tokens.tolist() == tokenizer.encode(text).tolist()


def test_the_command_writes_a_token_file(capsys):
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    flags = "--recipe gpt --data text.txt --layers 1 --width 8 --context 4 --steps 0 --out run"
    assert train_main("ddp", flags.split()) == 0
    command = ["data", "tokenize", "text.txt", "--tokenizer", "run", "--out", "tokens.npy"]
    assert main(command) == 0
    assert Characters(load("text.txt").characters).decode(np.load("tokens.npy")) == TEXT
    assert main(command) == 2
    Path("text.txt").write_text("of\nZ")
    assert main([*command, "--overwrite"]) == 2
    assert "text.txt, line 2: 'Z'" in capsys.readouterr().err
    assert len(np.load("tokens.npy")) == len(TEXT)
