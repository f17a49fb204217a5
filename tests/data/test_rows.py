"""JSON Lines for fine-tuning: which tokens are learned, and how rows become windows."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from minitrain.cli import train
from minitrain.data.text.loading import load_text
from minitrain.data.text.tokenizing import Characters
from minitrain.errors import UsageError


def chat(*turns):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def load(rows, context=64, *known, **options):
    Path("rows.jsonl").write_text(lines(rows), encoding="utf-8")
    return load_text("rows.jsonl", None, context, *known, **options)


def shown(tokenizer, example):
    """The targets, with a dot for each that is left out, and without the padding."""
    return "".join("·" if t == -100 else tokenizer.decode([t]) for t in example[1]).rstrip("·")


class Words:
    """Like a published tokenizer: special tokens, and a space that belongs to the next word."""

    words = ("<s>", "</s>", "[user]", "[assistant]", "Q", "A", ":", " ", " A", " yes", "yes", "no")
    start_token, end_token = 0, 1

    def encode(self, text):
        return np.array([self.words.index(w) for w in re.findall(r"</?s>|\[\w+\]| ?\w+|.", text)], np.int32)

    def decode(self, tokens):
        return "".join(self.words[token] for token in tokens)

    def chat_text(self, messages, add_generation_prompt):
        turns = "".join(f"[{m['role']}]{m['content']}</s>" for m in messages)
        return "<s>" + turns + "[assistant]" * add_generation_prompt


@pytest.mark.parametrize(
    ("row", "inputs", "targets"),
    [
        ({"text": "Q: yes"}, "<s>Q: yes", "Q: yes</s>"),
        ({"text": "<s>Q</s>"}, "<s>Q", "Q</s>"),
        ({"prompt": "Q A:", "completion": " yes", "text": None}, "<s>Q A: yes", "··· yes</s>"),
        ({"prompt": "Q A: ", "completion": "yes"}, "<s>Q A: yes", "··· yes</s>"),
        (
            {"messages": chat("Q", "yes", "A", "no")},
            "<s>[user]Q</s>[assistant]yes</s>[user]A</s>[assistant]no",
            "····yes</s>····no</s>",
        ),
        (
            {"prompt": chat("Q", "yes", "A"), "completion": chat("", "no")[1:]},
            "<s>[user]Q</s>[assistant]yes</s>[user]A</s>[assistant]no",
            "··········no</s>",
        ),
    ],
)
def test_only_answers_are_targets(row, inputs, targets):
    x, y = load([row], 16, 12, Words).train[0]
    assert x.shape == y.shape == (16,)
    assert Words().decode(np.trim_zeros(x, "b")) == inputs
    assert shown(Words(), (x, y)) == targets


def test_a_new_model_gets_the_characters_and_an_end_token():
    text = load([{"prompt": "2+2=", "completion": "4"}, {"messages": chat("é", "a\u2028b"), "id": 7}])
    tokenizer = Characters(text.characters)
    assert [shown(tokenizer, example) for example in text.train] == ["···4\0", "·" * 18 + "a\u2028b\0"]
    assert tokenizer.stop_tokens == {0}
    assert tokenizer.chat_text(chat("é"), True) == "user: é\nassistant: "
    assert "keys not used: id" in text.description


def test_packing_keeps_each_row_whole_and_once():
    sizes = np.random.default_rng(0).integers(1, 9, (200, 2))
    rows = [{"prompt": f"{i}" + "p" * p, "completion": "c" * c} for i, (p, c) in enumerate(sizes)]
    padded, packed = load(rows, 19), load(rows, 19, pack=True)
    assert not hasattr(padded.train, "documents")
    assert (len(padded.train), len(padded.test)) == (180, 20)
    assert sum(sorted(np.count_nonzero(x) for x, _ in packed.train)[:2]) > 19  # No two would fit in one.
    for alone, together in ((padded.train, packed.train), (padded.test, packed.test)):
        found = []
        for (x, y), ids in zip(together, together.documents(np.arange(len(together))), strict=True):
            assert (np.diff(ids) >= 0).all()
            found += [(x[ids == i].tolist(), y[ids == i].tolist()) for i in set(ids) if x[ids == i].any()]
            assert (y[x == 0] == -100).all()
        assert sorted(found) == sorted((x[x > 0].tolist(), y[x > 0].tolist()) for x, y in alone)


def test_a_tenth_is_held_out_from_all_over_the_file_with_its_copies():
    text = load([{"text": f"row {i // 2:03}"} for i in range(400)])
    train, test = ([shown(Characters(text.characters), e) for e in some] for some in (text.train, text.test))
    assert (len(train), len(test)) == (360, 40)
    assert not set(train) & set(test)
    assert min(test) < "ow 050" and max(test) > "ow 150"


def test_a_test_file_beside_the_training_file_is_the_test_set():
    Path("train.jsonl").write_text(lines([{"text": "abc"}] * 12))
    Path("valid.jsonl").write_text(lines([{"text": "xyz"}] * 3))
    Path("README.md").write_text("About")
    for source in (".", "train.jsonl"):
        text = load_text(source, None, 4)
        assert (len(text.train), len(text.test), text.characters) == (12, 3, "\0abcxyz")


def test_the_fingerprint_follows_the_mask_but_not_the_way_of_saving():
    first = load([{"prompt": "aé", "completion": "c"}]).fingerprint
    assert load([{"prompt": "a", "completion": "éc"}]).fingerprint != first
    Path("rows.jsonl").write_bytes(b'\xef\xbb\xbf\r\n{ "completion":"c", "prompt":"a\\u00e9" }\r\n\r\n')
    assert load_text("rows.jsonl", None, 64).fingerprint == first


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "ab', "not valid JSON"),
        (b'[{"text": "ab"}]', "no list around the rows"),
        (b"[", "no list around the rows"),
        (b'{"prompt": "ab", "response": "c"}', "its keys are .'prompt', 'response'"),
        (b'{"prompt": "ab", "completion": 4}', "both be strings"),
        (b'{"prompt": "ab", "completion": "c", "text": "abc"}', 'both "text" and "completion"'),
        (b'{"text": "ab", "text": "cd"}', "the key 'text' twice"),
        (b'{"text": ""}', "not empty"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "a\\ud83d"}', "half of a character"),
        (b'{"prompt": "", "completion": ""}', "no token to learn"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no message from the assistant"),
        (b'{"messages": [{"role": "Assistant", "content": "a"}]}', "the role 'Assistant'"),
        (b'{"messages": [{"from": "gpt", "value": "a"}]}', "message 1 must be like"),
        (b'{"text": "123456789"}', "takes 9 tokens, but --context is 8.*--context 9"),
    ],
)
def test_a_bad_row_is_named_by_its_line(line, cause):
    Path("rows.jsonl").write_bytes(b'{"text": "12345678"}\n\n' + line + b'\n{"text": "ab"}\n')
    with pytest.raises(UsageError, match=f"rows.jsonl, line 3: .*{cause}"):
        load_text("rows.jsonl", None, 8)


def test_what_the_model_cannot_take_is_refused():
    class Forgetful(Words):
        def chat_text(self, messages, add_generation_prompt):
            return super().chat_text(messages[-2:], add_generation_prompt)

    with pytest.raises(UsageError, match="line 1: the chat template rewrites"):
        load([{"messages": chat("Q", "yes", "A", "no")}], 32, 12, Forgetful)
    with pytest.raises(UsageError, match=r"line 1: token 11, .* outside the vocabulary"):
        load([{"text": "no"}], 32, 11, Words)
    with pytest.raises(UsageError, match=r"line 2: 'c' \(U\+0063\) is outside"):
        load([{"text": "ab"}, {"text": "abc"}], 32, 2, lambda: Characters("ab"))
    with pytest.raises(UsageError, match=r"--pack is for the rows of a \.jsonl"):
        load_text("opticks", None, 8, pack=True)


@pytest.mark.parametrize("recipe", ["gpt", "llama"])
def test_the_flags_give_packed_rows_the_loss_of_padded_ones(recipe):
    Path("rows.jsonl").write_text(lines({"prompt": f"{i}+{i}=", "completion": f"{2 * i}"} for i in range(60)))
    flags = f"--recipe {recipe} --data rows.jsonl --layers 1 --width 16 --context 24 --precision fp64"
    flags += " --batch-size 60 --train-steps 2 --lr 0.01"  # One batch is all of the rows, however they lie.
    summaries = []
    for out, pack in (("padded", "--no-pack"), ("packed", "--pack")):
        assert train.main("ddp", [*flags.split(), pack, "--out", out]) == 0
        summaries.append(json.loads(Path(out, "summary.json").read_text()))
    assert summaries[1]["train_examples"] < summaries[0]["train_examples"] / 2
    assert summaries[1]["test_loss"] == pytest.approx(summaries[0]["test_loss"], abs=1e-10)
