"""A published tokenizer: its tokens, its special tokens and its chat template."""

import json
from pathlib import Path

import pytest

from minitrain.errors import UsageError
from minitrain.huggingface import load_tokenizer
from tests.huggingface import tiny

MESSAGES = [{"role": "user", "content": "<é>"}]


def with_template(template):
    Path(tiny.write(), "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return load_tokenizer("gpt2")


def test_it_keeps_all_of_a_text_even_if_its_file_would_cut_it():
    cut = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    Path(tiny.write(), "tokenizer.json").write_text(json.dumps(tiny.tokenizer() | {"truncation": cut}))
    tokenizer, text = load_tokenizer("gpt2"), " naïve\r\n😀 "
    tokens = tokenizer.encode(text + "<|endoftext|>")
    assert tokens.tolist() == [*text.encode(), 256]
    assert tokenizer.decode(tokens) == text + "<|endoftext|>"


def test_special_tokens_come_from_the_tokenizer_or_else_from_the_model():
    def specials(source):
        tokenizer = load_tokenizer(source)
        assert tokenizer.encode("a").tolist() == [97]
        return tokenizer.start_token, tokenizer.end_token, tokenizer.stop_tokens

    assert specials(tiny.write_llama()) == (tiny.START, tiny.END, {tiny.END, tiny.TURN})
    assert specials(tiny.write(eos_token_id=50256)) == (None, 256, {256})
    assert specials(tiny.write(eos_token_id=10)) == (None, 10, {10})
    Path("gpt2/special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "!"}}))
    assert specials("gpt2") == (None, 33, {10, 33})


def test_a_token_that_is_added_at_the_end_is_no_start_token():
    path = Path(tiny.write_llama(), "tokenizer.json")
    described = json.loads(path.read_text())
    described["post_processor"]["single"].reverse()
    path.write_text(json.dumps(described))
    assert load_tokenizer("llama").start_token is None


def test_vocab_and_merges_alone_get_the_way_to_convert_them():
    Path(tiny.write(), "tokenizer.json").rename("gpt2/vocab.json")
    with pytest.raises(UsageError, match=r"has no tokenizer\.json.*makes one from vocab\.json"):
        load_tokenizer("gpt2")


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("  {% for m in messages %}\n{{ m.content | tojson }}{% break %}{% endfor %}", '"<é>"'),
        ("{% generation %}{{ eos_token }}{% endgeneration %}", "<|endoftext|>"),
        ([{"name": "tools", "template": "no"}, {"name": "default", "template": "yes"}], "yes"),
    ],
)
def test_a_template_is_read_as_in_transformers(template, text):
    assert with_template(template).chat_text(MESSAGES) == text


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% for %}", "chat template fails"),
        (3, "chat_template is no text"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_refused(template, message):
    with pytest.raises(UsageError, match=message):
        with_template(template).chat_text(MESSAGES)
