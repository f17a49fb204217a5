"""Reading GPT-2 folders, and what is refused. test_transformers.py shows that the names mean the same."""

import json
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import minitrain
from minitrain import models, nn
from minitrain.errors import UsageError
from minitrain.interop.huggingface.reading import is_published
from minitrain.interop.huggingface.tokenizer import load_tokenizer
from minitrain.interop.huggingface.writing import write_folder
from tests.gpt2 import tiny
from tests.ranks import on_ranks


def started(source, **shape):
    settings = minitrain.Settings(init_from=source)
    model = models.gpt(**tiny.shape_of(source) | shape)
    return minitrain.Trainer(model, settings=settings, loss=nn.token_cross_entropy).weights()


def test_only_a_hub_name_or_a_models_folder_is_a_source():
    Path("empty").mkdir()
    run = Path(__file__).parents[1] / "fixtures" / "run-v1"
    assert is_published("hf:any/name") and is_published(Path(tiny.write()))
    assert not any(map(is_published, ["empty", "nowhere", run, run / "checkpoint.h5"]))


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_every_weight_arrives_and_the_masks_do_not(prefix):
    theirs = tiny.tensors()
    stored = {prefix + name: tensor for name, tensor in theirs.items()}
    ours = started(tiny.write(weights=stored | {"lm_head.weight": theirs["wte.weight"]}))
    kept = [tensor for name, tensor in theirs.items() if not name.endswith(".attn.bias")]
    assert sorted(t.tobytes() for t in ours.values()) == sorted(t.tobytes() for t in kept)
    np.testing.assert_array_equal(ours["block2.attention.branch.qkv.bias"], theirs["h.1.attn.c_attn.bias"])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_files_are_widened(dtype):
    halves = {name: tensor.astype(dtype) for name, tensor in tiny.tensors().items()}
    tokens = tiny.weights_of(tiny.write(weights=halves))["tokens.weight"]
    assert tokens.dtype == np.float32 and (tokens == halves["wte.weight"].astype(np.float32)).all()


def test_a_shorter_context_keeps_the_first_positions():
    positions = started(tiny.write(), context=5)["positions.weight"]
    np.testing.assert_array_equal(positions, tiny.tensors()["wpe.weight"][:5])


@pytest.mark.parametrize(
    ("shape", "message"),
    [({"heads": 4}, "has 2 heads"), ({"context": 13}, r"\(13, 8\) in the model"), ({"layers": 1}, "block2")],
)
def test_a_model_of_another_shape_is_refused(shape, message):
    with pytest.raises(UsageError, match=message):
        started(tiny.write(), **shape)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "bert"}, "type 'bert'"),
        ({"activation_function": "gelu"}, 'activation_function = "gelu"'),
        ({"layer_norm_epsilon": 1e-6}, "layer_norm_epsilon"),
        ({"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx = true"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"n_inner": 16}, "n_inner = 16"),
        ({"n_head": "2"}, "whole number as n_head"),
        ({"n_layer": 3}, "lacks transformer.h.2.ln_1.weight"),
        ({"n_layer": 1}, "has transformer.h.1.attn.c_attn.bias"),
    ],
)
def test_another_architecture_is_refused(config, message):
    with pytest.raises(UsageError, match=message):
        tiny.weights_of(tiny.write(**config))


def test_a_head_of_its_own_is_refused():
    weights = tiny.tensors()
    with pytest.raises(UsageError, match="head of its own"):
        tiny.weights_of(tiny.write(weights=weights | {"lm_head.weight": weights["wte.weight"] + 1}))


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("config.json", tiny.shape_of),
        ("model.safetensors", tiny.weights_of),
        ("tokenizer.json", load_tokenizer),
    ],
)
def test_a_cut_or_missing_file_is_named(name, read):
    path = Path(tiny.write(), name)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(UsageError, match=f"{name} (is damaged|cannot be read)"):
        read("gpt2")
    path.unlink()
    with pytest.raises(UsageError, match=f"has no {name}"):
        read("gpt2")


@pytest.mark.parametrize(("module", "source"), [("huggingface_hub", "hf:a/b"), ("tokenizers", "gpt2")])
def test_a_missing_extra_gets_its_install_command(module, source, monkeypatch):
    tiny.write()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=f"pip install .*{module}"):
        load_tokenizer(source)


def test_the_tokenizer_keeps_all_of_a_text_even_if_its_file_would_cut_it():
    cut = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    Path(tiny.write(), "tokenizer.json").write_text(json.dumps(tiny.tokenizer() | {"truncation": cut}))
    tokenizer, text = load_tokenizer("gpt2"), " naïve\r\n😀 "
    tokens = tokenizer.encode(text + "<|endoftext|>")
    assert tokens.tolist() == [*text.encode(), 256]
    assert tokenizer.decode(tokens) == text + "<|endoftext|>"


def bytes_to_load(comm, source):
    engine = minitrain.Engine(models.gpt(**tiny.shape_of(source)), comm=comm, stage="zero3")
    tracemalloc.start()
    engine.load_weights(tiny.weights_of(source))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    loaded, stored = engine.weights(), tiny.weights_of(source)
    return peak, all(np.array_equal(loaded[name], stored[name]) for name in stored)


def test_under_zero3_no_rank_holds_the_whole_model_while_loading(tmp_path):
    shape = {"vocabulary": 64, "layers": 8, "heads": 2, "width": 128, "context": 8}
    model = models.gpt(**shape)
    model.initialize(seed=1)
    weights = {name: parameter.data for name, parameter in model.named_parameters().items()}
    write_folder(tmp_path / "gpt2", "gpt", shape, weights)
    whole = sum(tensor.nbytes for tensor in weights.values())
    for peak, is_loaded in on_ranks(2, bytes_to_load, str(tmp_path / "gpt2")):
        assert is_loaded and whole / 100 < peak < whole / 4
