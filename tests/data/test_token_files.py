"""Files of tokens: their types, their headers, and reading them from the disk."""

import io
import os
import pickle
import struct
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

from minitrain.data.text.tokenizing import Characters
from minitrain.errors import RunError, UsageError
from tests.data.texts import TOKENS, load

RANDOM = np.random.default_rng(0).integers(0, 50_000, 600)


def with_llm_c_header(magic, dtype):
    return np.pad([magic, 1, len(RANDOM)], (0, 253)).astype("<i4").tobytes() + RANDOM.astype(dtype).tobytes()


def as_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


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


def test_a_token_file_does_not_become_resident():
    size = 1 << 27
    with open("large.bin", "wb") as file:
        file.truncate(size)
    before = psutil.Process().memory_info().rss
    text = load("large.bin", context=1 << 16)
    assert sum(len(x) for x, _ in text.train) > 0.89 * size / 2
    assert psutil.Process().memory_info().rss - before < size / 4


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
