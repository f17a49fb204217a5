"""Reading GPT-2 and Llama folders, and what is refused. test_transformers.py shows that the names mean the same."""

import json
import subprocess
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import minitrain
from minitrain import models, nn
from minitrain.errors import UsageError
from minitrain.huggingface import load_model, load_tokenizer, load_weights, save_model
from minitrain.interop.huggingface.reading import is_published
from tests.huggingface import tiny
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
    tokens = load_weights(tiny.write(weights=halves))["tokens.weight"]
    assert tokens.dtype == np.float32 and (tokens == halves["wte.weight"].astype(np.float32)).all()


def test_a_shorter_context_keeps_the_first_positions():
    positions = started(tiny.write(), context=5)["positions.weight"]
    np.testing.assert_array_equal(positions, tiny.tensors()["wpe.weight"][:5])


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"heads": 4}, "heads is 2 there, but 4 here"),
        ({"context": 13}, r"\(13, 8\) in the model"),
        ({"layers": 1}, "block2"),
    ],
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
        load_weights(tiny.write(**config))


def test_a_head_of_its_own_is_refused():
    weights = tiny.tensors()
    with pytest.raises(UsageError, match="head of its own"):
        load_weights(tiny.write(weights=weights | {"lm_head.weight": weights["wte.weight"] + 1}))


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("config.json", tiny.shape_of),
        ("model.safetensors", load_weights),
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


@pytest.mark.parametrize(
    ("write", "tensors", "embedding"),
    [
        (
            tiny.write,
            {f"transformer.{name}": t for name, t in tiny.tensors().items()},
            "transformer.wte.weight",
        ),
        (
            partial(tiny.write_llama, tie_word_embeddings=True),
            tiny.llama_tensors(True),
            "model.embed_tokens.weight",
        ),
    ],
    ids=["gpt2", "llama"],
)
def test_shards_a_compiled_model_and_a_tied_head_alone_give_the_same_weights(write, tensors, embedding):
    expected = dict(load_weights(write("plain", tensors)))
    for folder in (
        tiny.shard(write("sharded", tensors)),
        write("compiled", {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()}),
        write("head", {"lm_head.weight" if name == embedding else name: t for name, t in tensors.items()}),
    ):
        np.testing.assert_equal(dict(load_weights(folder)), expected)


def test_bf16_loads_in_a_process_that_has_not_met_it():
    tiny.write(weights={name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tiny.tensors().items()})
    job = subprocess.run(
        [sys.executable, "-m", "minitrain", "sample", "gpt2", "--tokens", "1"], capture_output=True
    )
    assert job.returncode == 0, job.stderr


def test_a_missing_shard_and_an_index_that_leads_elsewhere_are_named():
    Path(tiny.shard(tiny.write_llama()), "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(UsageError, match="has no model-00002-of-00003"):
        load_weights("llama")
    index = {"weight_map": {"model.norm.weight": f"../{tiny.write()}/model.safetensors"}}
    Path("llama/model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UsageError, match="must name files beside it"):
        load_weights("llama")


@pytest.mark.parametrize("tied", [False, True])
def test_a_llama_goes_back_as_it_came(tied):
    source = tiny.write_llama(tie_word_embeddings=tied, rope_scaling=tiny.LLAMA_3)
    save_model("back", load_model(source), load_weights(source), context=64)
    np.testing.assert_equal(load_file("back/model.safetensors"), tiny.llama_tensors(tied))
    assert tiny.shape_of("back") == tiny.shape_of(source)


def test_the_rotary_fields_of_transformers_4_and_5_mean_the_same():
    old = tiny.shape_of(tiny.write_llama(rope_scaling=tiny.LLAMA_3))
    new = tiny.shape_of(tiny.write_llama(rope_theta=None, rope_parameters=tiny.LLAMA_3 | {"rope_theta": 50}))
    assert old == new and (new["rope_theta"], new["rope_scaling"]) == (50, (8, 1, 4, 16))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        ({"attention_bias": True}, "attention_bias = true"),
        ({"mlp_bias": True}, "mlp_bias = true"),
        ({"sliding_window": 8}, "sliding_window = 8"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"rope_parameters": {"rope_type": "yarn"}}, 'rope_type = "yarn"'),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 'rope_type = "linear"'),
        ({"rope_scaling": {"rope_type": "llama3"}}, "positive number as factor"),
        ({"rope_scaling": "llama3"}, "rope_scaling of llama must be"),
        ({"rope_theta": None}, "positive number as rope_theta"),
        ({"rms_norm_eps": "1e-5"}, "positive number as rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, 'tie_word_embeddings = "false"'),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_key_value_heads": 2}, r"k_proj.weight is \(12, 12\), but config.json calls for \(8, 12\)"),
    ],
)
def test_a_llama_that_computes_something_else_is_refused_by_the_field(config, message):
    with pytest.raises(UsageError, match=message):
        dict(load_weights(tiny.write_llama(**config)))


@pytest.mark.parametrize(
    "other", [{"rope_theta": 100.0}, {"rms_norm_eps": 1e-5}, {"rope_scaling": tiny.LLAMA_3}]
)
def test_a_programs_llama_with_the_same_tensors_but_another_function_is_refused(other):
    model, settings = (
        load_model(tiny.write_llama("other", **other)),
        minitrain.Settings(init_from=tiny.write_llama()),
    )
    with pytest.raises(UsageError, match=r"(theta|eps|scaling) is .* there, but .* here"):
        minitrain.Trainer(model, settings=settings, loss=nn.token_cross_entropy)


def bytes_to_load(comm, *sources):
    results = []
    for source in sources:
        engine = minitrain.Engine(load_model(source), comm=comm, stage="zero3")
        tracemalloc.start()
        engine.load_weights(load_weights(source))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        loaded, stored = engine.weights(), load_weights(source)
        whole = sum(tensor.nbytes for tensor in loaded.values())
        results.append((peak / whole, all(np.array_equal(loaded[name], stored[name]) for name in stored)))
    return results


def test_under_zero3_no_rank_holds_the_whole_model_while_loading(tmp_path):
    for name, model in {
        "gpt": models.gpt(64, layers=8, context=8),
        "llama": models.llama(64, layers=8),
    }.items():
        model.initialize(seed=1)
        save_model(name, model, {key: parameter.data for key, parameter in model.named_parameters().items()})
    for results in on_ranks(2, bytes_to_load, str(tmp_path / "gpt"), str(tmp_path / tiny.shard("llama"))):
        assert all(is_loaded and 1 / 100 < share < 1 / 4 for share, is_loaded in results), results
