"""`minitrain sample`, and `models.generate`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from minitrain import Settings, Trainer, models, nn
from minitrain.cli.main import main
from minitrain.huggingface import load_model, load_tokenizer, load_weights
from minitrain.models.generation import as_text, draw
from tests.huggingface import tiny
from tests.huggingface.tiny import LINE, SMALL, sample, trained


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It knows LINE by heart. Its text is gone."""
    text = tmp_path_factory.mktemp("text") / "line.txt"
    text.write_text(LINE * 101, encoding="utf-8")
    folder = trained(text.with_name("run"), data=str(text), train_steps=30, lr=0.01, dropout=0.01, **SMALL)
    text.unlink()
    return folder


@pytest.mark.parametrize("exported", [None, "model.safetensors", "folder"])
def test_a_run_or_its_export_recites_its_text_far_beyond_the_context(run, exported, capsys):
    assert exported is None or main(["export", run, "--to", exported]) == 0
    flags = ["--prompt", LINE[:10], "--tokens", "29", "--temperature", "0"]
    assert sample(capsys, exported or run, *flags) == LINE * 3 + "\n"


def test_the_seed_decides_the_text(capsys):
    texts = [sample(capsys, tiny.write(), "--tokens", "20", "--seed", seed) for seed in "001"]
    assert texts[0] == texts[1] != texts[2]
    greedy = sample(capsys, "gpt2", "--tokens", "20", "--temperature", "0")
    assert greedy == sample(capsys, "gpt2", "--tokens", "20", "--top-k", "1") != texts[0]
    assert greedy == sample(capsys, "gpt2", "--tokens", "20", "--temperature", "1e-320")


class RunningMean(nn.Layer):
    """A layer that reads earlier tokens, and knows nothing of the key-value cache."""

    def forward(self, x, context):
        return x.cumsum(axis=1) / np.arange(1, x.shape[1] + 1)[:, None], None


@pytest.mark.parametrize("kind", ["gpt", "llama", "experts", "own"])
def test_each_token_is_the_whole_models_choice_for_the_latest_window(kind):
    source = tiny.write() if kind == "gpt" else tiny.write_llama()
    model, weights = load_model(source), load_weights(source)
    if kind == "experts":
        model = models.llama(50, layers=2, width=16, experts=3, active_experts=2)
        weights = {
            name: 30 * np.float32(p.initial_value(seed))
            for seed, (name, p) in enumerate(model.named_parameters().items())
        }
    if kind == "own":
        model.layers["dropout"] = RunningMean()
    tokens = [5, 6, 7]
    made = list(models.generate(model, weights, tokens, context=12, tokens=16, temperature=0))
    for name, parameter in model.named_parameters().items():
        parameter.data = weights[name]
    for _ in range(16):
        tokens.append(model.forward(np.array([tokens[-12:]]), nn.Context(training=False))[0][0, -1].argmax())
    assert made == tokens[3:] and len(set(made)) > 1


def test_each_token_is_read_once(monkeypatch):
    lengths, forward = [], nn.Embedding.forward
    monkeypatch.setattr(
        nn.Embedding, "forward", lambda self, x, c: (lengths.append(x.size), forward(self, x, c))[1]
    )
    source = tiny.write_llama()
    list(models.generate(load_model(source), load_weights(source), [1, 2, 3], context=64, tokens=4))
    assert lengths == [3, 1, 1, 1]


def test_a_programs_model_is_sampled_while_it_trains():
    windows = np.arange(900).reshape(-1, 9) % 7
    settings = Settings(lr=0.03, optimizer="adam", stage="zero3", precision="bf16", batch_size=8, epochs=9)
    model = models.llama(7, layers=1, width=16)
    trainer = Trainer(model, (windows[:, :-1], windows[:, 1:]), (), settings, loss=nn.token_cross_entropy)
    for _ in range(2):
        for _ in range(15):
            trainer.step()
        made = models.generate(model, trainer.weights(), [0, 1], context=8, temperature=0, stop={6})
        assert list(made) == [2, 3, 4, 5]


def chain(folder, following):
    """A Llama whose blocks do nothing, so that `following` alone says which token comes after which."""
    weights = {name: np.zeros_like(tensor) for name, tensor in tiny.llama_tensors().items()}
    weights["model.norm.weight"] += 1
    for column, (token, successor) in enumerate(following.items()):
        weights["model.embed_tokens.weight"][token, column] = weights["lm_head.weight"][successor, column] = 1
    return tiny.write_llama(folder, weights)


@pytest.mark.parametrize("end", [tiny.END, tiny.TURN])
def test_a_text_begins_with_the_start_token_and_stops_at_any_end_token(end, capsys):
    source = chain("llama", {tiny.START: ord("h"), ord("h"): ord("i"), ord("i"): end, end: ord("h")})
    assert sample(capsys, source, "--prompt=", "--temperature", "0") == "hi\n"


def test_chat_prints_the_answer_to_the_templates_text(capsys, monkeypatch):
    prompts, source = [], chain("llama", {ord(":"): ord("o"), ord("o"): ord("k"), ord("k"): tiny.TURN})
    monkeypatch.setattr(
        "minitrain.cli.sample.generate",
        lambda model, weights, prompt, **k: (
            prompts.append(prompt),
            models.generate(model, weights, prompt, **k),
        )[1],
    )
    assert sample(capsys, source, "--chat", "--prompt", "?", "--temperature", "0") == "ok\n"
    sample(capsys, source, "--prompt", "?", "--tokens", "1")
    assert prompts == [[tiny.START, *b"u:?", tiny.TURN, *b"a:"], [tiny.START, *b"?"]]
    assert main(["sample", tiny.write(), "--chat", "--prompt", "?"]) == 2
    assert "has no chat template" in capsys.readouterr().err


def test_a_text_without_a_line_break_needs_no_prompt(capsys):
    Path("text.txt").write_text("abc" * 100)
    text = sample(capsys, trained("run", data="text.txt", train_steps=1, **SMALL), "--tokens", "5")
    assert len(text) == 7 and set(text.strip()) <= set("abc")


def test_a_padded_vocabulary_gives_only_tokens_with_a_spelling_and_a_far_larger_one_is_refused(capsys):
    def padded(size):
        table = np.random.default_rng(0).normal(0, 50, (size, tiny.WIDTH)).astype(np.float32)
        table[: tiny.VOCABULARY] = np.where(
            np.arange(tiny.VOCABULARY)[:, None] // 16 == 6, table[: tiny.VOCABULARY], 0
        )
        return tiny.write(weights=tiny.tensors() | {"wte.weight": table}, vocab_size=size)

    assert len(sample(capsys, padded(500), "--prompt", "a", "--tokens", "9", "--temperature", "0")) == 11
    assert main(["sample", padded(5000)]) == 2
    assert "has 257 tokens and the model 5,000" in capsys.readouterr().err


def test_draws_follow_the_softmax_at_that_temperature_among_the_top_k():
    logits, rng = np.log([1.0, 2.0, 0.5, 3.0]), np.random.default_rng(0)
    counts = np.bincount([draw(logits, 0.5, 3, rng) for _ in range(4000)], minlength=4)
    assert counts[2] == 0
    np.testing.assert_allclose(counts / 4000, np.array([1, 4, 0, 9]) / 14, atol=0.02)


def test_a_character_split_over_tokens_appears_whole_as_soon_as_it_is_complete():
    decode, tokens = load_tokenizer(tiny.write()).decode, iter("a😀éb€".encode()[:-1])
    pieces = as_text([65], tokens, decode)
    assert [next(pieces), next(pieces)] == ["a", "😀"]
    assert tokens.__length_hint__() == 5
    assert list(pieces) == ["é", "b", "\N{REPLACEMENT CHARACTER}"]


def test_text_appears_as_it_is_made_and_ends_when_nobody_reads(run):
    command = [sys.executable, "-m", "minitrain", "sample", run, "--tokens", str(10**12)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert 0 < len(process.stdout.read1()) < 4096  # Less than any buffer would hold back.
            process.stdout.close()
            assert (process.wait(60), process.stderr.read()) == (141, b"")
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tokens -1", "--tokens must be"),
        ("--temperature -0.5", "--temperature must be"),
        ("--temperature nan", "--temperature must be"),
        ("--top-k 0", "--top-k must be"),
        ("--seed -1", "--seed must be"),
        ("--prompt=", "--prompt is empty"),
        ("--prompt zwei", "'i' (U+0069)"),
        ("--chat", "needs a --prompt"),
        ("--tokenizer gpt2", "trained on characters"),
    ],
)
def test_bad_flags_are_refused_before_any_text(run, flags, message, capsys):
    capsys.readouterr()
    assert main(["sample", run, *flags.split()]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_what_is_no_sound_gpt_is_refused(capsys):
    nan = tiny.tensors() | {"ln_f.bias": np.full(tiny.WIDTH, np.nan, np.float32)}
    for source, message in {
        "nowhere": "there is no nowhere",
        str(Path(__file__).parents[1] / "fixtures" / "run-v1-command"): "no run of --recipe gpt",
        tiny.write("wide", n_embd=16): "tokens.weight should be (257, 16)",
        tiny.write("diverged", nan): "not finite",
    }.items():
        assert main(["sample", source]) == 2
        assert message in capsys.readouterr().err


def test_a_run_on_token_files_needs_its_tokenizer_named(capsys):
    np.save("tokens.npy", np.arange(200) % 100)
    trained("run", data="tokens.npy", train_steps=1, **SMALL)
    assert main(["sample", "run"]) == 2
    assert "--tokenizer hf:" in capsys.readouterr().err
    text = sample(capsys, "run", "--tokenizer", tiny.write(), "--tokens", "5")
    assert len(text.encode().decode("unicode_escape")) == 7  # Control characters are spelled out.
    assert main(["sample", "run", "--tokenizer", "gpt2", "--prompt", "z"]) == 2
    assert "has token 122" in capsys.readouterr().err
