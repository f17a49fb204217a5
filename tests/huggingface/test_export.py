"""`minitrain export` to a folder, `save_model`, and the tokenizer that a run keeps."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from minitrain import Settings, Trainer, models, nn
from minitrain.cli.main import main
from minitrain.errors import UsageError
from minitrain.huggingface import load_model, load_tokenizer, load_weights, save_model
from minitrain.models.generation import with_weights
from minitrain.recipes.assembly import recipe_trainer
from minitrain.runs.folder import read_config
from tests.huggingface import tiny
from tests.huggingface.tiny import LINE, SMALL, sample, trained

GREEDY = ("--prompt", "Boxer", "--tokens", "9", "--temperature", "0")


@pytest.fixture(autouse=True)
def _text(_own_working_folder):
    Path("text.txt").write_text(LINE * 20, encoding="utf-8")


@pytest.fixture
def run(_text):
    return trained("run", data="text.txt", train_steps=1, **SMALL)


def tuned(out, source, recipe="gpt", **settings):
    return trained(out, recipe, data="text.txt", init_from=source, context=4, train_steps=1, **settings)


def export(run, target, *flags):
    assert main(["export", run, "--to", target, *flags]) == 0
    return target


@pytest.mark.parametrize(("recipe", "write"), [("gpt", tiny.write), ("llama", tiny.write_llama)])
def test_a_run_and_its_exports_need_no_source_and_give_one_text(recipe, write, capsys):
    expected, weights = sample(capsys, write("source"), *GREEDY), dict(load_weights("source"))
    shape, tokens = tiny.shape_of("source"), load_tokenizer("source").encode(LINE)
    tuned("first", "source", recipe, lr=0, min_lr=0)
    export(trained("other", data="text.txt", train_steps=1, **SMALL), "source", "--overwrite")
    tuned("second", export("first", "first.safetensors"), recipe, lr=0, min_lr=0)
    shutil.move("second", "moved")
    shutil.rmtree("first")
    for source in ("first.safetensors", "moved", export("moved", "folder")):
        assert sample(capsys, source, *GREEDY) == expected
        np.testing.assert_equal(load_tokenizer(source).encode(LINE), tokens)
    assert tiny.shape_of("folder") == shape
    np.testing.assert_equal(dict(load_weights("folder")), weights)


def test_a_run_resumes_without_its_source_and_an_older_run_gets_its_copy(capsys):
    def resume(steps):
        config = read_config(Path("run"))
        settings = Settings.from_config(config | {"steps": steps})
        return recipe_trainer(settings, config=config).fit("run", resume=True)["steps"]

    trained("run", data="text.txt", init_from=tiny.write(), context=4, train_steps=3, steps=1)
    expected, config = sample(capsys, "run", *GREEDY), json.loads(Path("run/config.json").read_text())
    shutil.rmtree("run/tokenizer")  # As version 0.1.0 left it.
    Path("run/config.json").write_text(json.dumps(config | {"tokenizer": {"published": config["init_from"]}}))
    assert sample(capsys, "run", *GREEDY) == expected
    assert resume(2) == 2
    shutil.rmtree("gpt2")
    assert resume(3) == 3 and load_tokenizer("run").size == tiny.VOCABULARY


def test_special_tokens_and_the_chat_template_are_kept():
    source = load_tokenizer(tiny.write_llama())
    back = load_tokenizer(export(tuned("run", "llama", "llama"), "back"))
    for name in ("special_tokens", "chat_template", "start_token", "end_token", "stop_tokens"):
        assert getattr(back, name) == getattr(source, name)
    assert back.config["model_input_names"] == ["input_ids", "attention_mask"]
    config = json.loads(Path("back/config.json").read_text())
    ids = [config[f"{role}_token_id"] for role in ("bos", "eos", "pad")]
    assert ids == [tiny.START, [tiny.END, tiny.TURN], tiny.PAD]


@pytest.mark.filterwarnings("ignore:.*there is no test set")
def test_a_model_of_characters_is_exported_without_the_tokenizers_library(monkeypatch):
    Path("rows.jsonl").write_text(json.dumps({"prompt": "1+1=", "completion": "2"}) + "\n")
    trained("run", "llama", data="rows.jsonl", train_steps=1, batch_size=1, **SMALL)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "tokenizers", None)
        export("run", "folder")
    tokenizer = load_tokenizer("folder")
    assert tokenizer.encode("+12=").tolist() == [1, 2, 3, 4] and tokenizer.stop_tokens == {0}
    assert tokenizer.chat_text([{"role": "user", "content": "1"}], True) == "user: 1\nassistant: "


def test_overwrite_leaves_nothing_of_the_earlier_model_and_all_else(capsys):
    np.save("tokens.npy", np.arange(200) % 100)
    trained("run", data="tokens.npy", train_steps=1, **SMALL)
    Path(tiny.shard(tiny.write_llama()), "README.md").write_text("mine")
    export("run", "llama", "--overwrite")
    assert "has no tokenizer" in capsys.readouterr().err
    assert {path.name for path in Path("llama").iterdir()} == {
        "README.md",
        "config.json",
        "model.safetensors",
    }


def test_lora_is_merged_from_a_run_and_from_a_program():
    x = np.arange(32).reshape(4, 8)
    settings = Settings(
        init_from=tiny.write_llama(), lora_rank=2, precision="fp64", batch_size=4, lr=0.1, steps=2, epochs=2
    )
    trainer = Trainer(load_model("llama"), (x, x + 1), (), settings, loss=nn.token_cross_entropy)
    trainer.fit("program")
    save_model("saved", trainer.model, trainer.weights(), load_tokenizer("llama"))
    merged, start = load_weights("saved"), load_weights("llama")
    logits, _ = with_weights(load_model("saved"), merged).forward(x, nn.Context(training=False))
    np.testing.assert_allclose(logits, trainer.predict(x), atol=1e-12)

    exported = load_weights(export(tuned("run", "llama", "llama", lora_rank=2), "exported"))
    for weights in (merged, exported):
        changed = {name for name in start if not np.array_equal(weights[name], start[name])}
        assert changed == {name for name in start if "block" in name and "norm" not in name}


@pytest.mark.parametrize(
    "change", [{"gelu": nn.ReLU()}, {"extra": nn.GELU()}, {"norm": nn.LayerNorm(8, eps=0.1)}]
)
def test_a_changed_model_is_not_saved_as_what_it_was(change):
    model = models.gpt(**tiny.shape_of(tiny.write()))
    model.named_layers()["block2.mlp.branch"].layers |= change
    with pytest.raises(UsageError, match="only the layers of"):
        save_model("folder", model, load_weights("gpt2"))
    assert not Path("folder").exists()


def test_a_file_knows_the_heads_that_its_weights_were_trained_with(run):
    model = models.gpt(len(set(LINE)), **SMALL | {"heads": 4})
    with pytest.raises(UsageError, match="heads is 2 there, but 4 here"):
        Trainer(
            model, settings=Settings(init_from=export(run, "file.safetensors")), loss=nn.token_cross_entropy
        )


def test_experts_are_sampled_and_exported_to_a_file_but_not_as_a_llama(capsys):
    trained("run", "llama", data="text.txt", train_steps=1, experts=3, active_experts=2, **SMALL)
    assert sample(capsys, "run", *GREEDY) == sample(capsys, export("run", "file.safetensors"), *GREEDY)
    assert main(["export", "run", "--to", "folder"]) == 2
    assert "no --experts" in capsys.readouterr().err and not Path("folder").exists()


def test_ema_exports_the_averaged_weights(run, capsys):
    assert main(["export", run, "--to", "folder", "--ema"]) == 2
    assert "without --ema" in capsys.readouterr().err
    trained("averaged", train_steps=1, test_samples=1, ema=0.5, **SMALL)
    assert (
        main(["export", "averaged", "--to", "last"])
        == main(["export", "averaged", "--to", "ema", "--ema"])
        == 0
    )
    last, ema = (load_weights(folder)["norm.bias"] for folder in ("last", "ema"))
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
