"""`minitrain sample`, and `minitrain export` to a folder."""

import json
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from minitrain import models, nn
from minitrain.cli.main import main
from minitrain.interop.huggingface.tokenizer import load_tokenizer
from minitrain.models.generation import as_text, attach, continuation, draw
from minitrain.recipes.assembly import recipe_trainer
from minitrain.recipes.catalogue import recipe_settings
from tests.gpt2 import tiny

LINE = "zwölf Boxer!\n"
SMALL = {"layers": 1, "heads": 2, "width": 32, "context": 8}


def trained(out, **settings):
    recipe_trainer(recipe_settings("gpt", warmup_steps=0, **settings)).fit(out)
    return str(out)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It knows LINE by heart. Its text is gone."""
    text = tmp_path_factory.mktemp("text") / "line.txt"
    text.write_text(LINE * 101, encoding="utf-8")
    folder = trained(text.with_name("run"), data=str(text), train_steps=30, lr=0.01, dropout=0.01, **SMALL)
    text.unlink()
    return folder


def sample(capsys, *arguments):
    capsys.readouterr()
    assert main(["sample", *arguments]) == 0
    return capsys.readouterr().out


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


def test_each_token_is_the_whole_models_choice_for_the_latest_window():
    model = models.gpt(**tiny.shape_of(tiny.write()))
    attach(model, tiny.weights_of("gpt2"))
    tokens = list(range(tiny.CONTEXT - 3))
    made = continuation(model, tokens.copy(), tiny.CONTEXT, temperature=0, top_k=None, seed=0)
    for token in islice(made, 8):
        logits, _ = model.forward(np.array([tokens[-tiny.CONTEXT :]]), nn.Context(training=False))
        assert token == logits[0, -1].argmax()
        tokens.append(token)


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
    assert main(["export", "run", "--to", "gpt2", "--overwrite"]) == 0
    assert "has no tokenizer" in capsys.readouterr().err and not Path("gpt2/tokenizer.json").exists()


def test_a_fine_tuned_model_goes_back_in_the_format_that_it_came_in():
    Path("text.txt").write_text(LINE * 20, encoding="utf-8")
    trained("run", data="text.txt", init_from=tiny.write(), context=4, train_steps=1, lr=0, min_lr=0)
    assert main(["export", "run", "--to", "back"]) == 0
    assert tiny.shape_of("back") == tiny.shape_of("gpt2")
    np.testing.assert_equal(dict(tiny.weights_of("back")), dict(tiny.weights_of("gpt2")))
    assert json.loads(Path("back/tokenizer.json").read_text()) == tiny.tokenizer()
    assert json.loads(Path("back/config.json").read_text())["eos_token_id"] == 256


def test_ema_exports_the_averaged_weights(run, capsys):
    assert main(["export", run, "--to", "folder", "--ema"]) == 2
    assert "without --ema" in capsys.readouterr().err
    trained("averaged", train_steps=1, test_samples=1, ema=0.5, **SMALL)
    assert (
        main(["export", "averaged", "--to", "last"])
        == main(["export", "averaged", "--to", "ema", "--ema"])
        == 0
    )
    last, ema = (tiny.weights_of(folder)["norm.bias"] for folder in ("last", "ema"))
    assert last.any() and np.allclose(ema, last / 2, rtol=1e-6, atol=0)  # It started at zero.


def test_nothing_is_replaced_without_overwrite(run, capsys):
    Path("notes").write_text("mine")
    for target in ("folder", "file.safetensors"):
        assert [main(["export", run, "--to", target, *flag]) for flag in ([], [], ["--overwrite"])] == [
            0,
            2,
            0,
        ]
    for target, message in {
        (tiny.write(),): "give --overwrite",
        (run, "--overwrite"): "would lose it",
        ("notes", "--overwrite"): "is a file",
    }.items():
        assert main(["export", run, "--to", *target]) == 2
        assert message in capsys.readouterr().err
    assert tiny.shape_of("gpt2")["width"] == tiny.WIDTH
