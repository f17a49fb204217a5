"""GPT-2 and Llama folders small enough to make in a test, spelled out as the published ones are."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from minitrain.cli.main import main
from minitrain.interop.huggingface.reading import read_published
from minitrain.recipes.assembly import recipe_trainer
from minitrain.recipes.catalogue import recipe_settings

VOCABULARY, LAYERS, HEADS, WIDTH, CONTEXT = 257, 2, 2, 8, 12
CONFIG = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "vocab_size": VOCABULARY,
    "n_layer": LAYERS,
    "n_head": HEADS,
    "n_embd": WIDTH,
    "n_positions": CONTEXT,
}


def shape_of(source):
    return dict(read_published(source).shape)


def tensors():
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
    modules = {"ln_f": (WIDTH,)}
    for layer in range(LAYERS):
        shapes[f"h.{layer}.attn.bias"] = (1, 1, CONTEXT, CONTEXT)
        modules |= {
            f"h.{layer}.ln_1": (WIDTH,),
            f"h.{layer}.attn.c_attn": (WIDTH, 3 * WIDTH),
            f"h.{layer}.attn.c_proj": (WIDTH, WIDTH),
            f"h.{layer}.ln_2": (WIDTH,),
            f"h.{layer}.mlp.c_fc": (WIDTH, 4 * WIDTH),
            f"h.{layer}.mlp.c_proj": (4 * WIDTH, WIDTH),
        }
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def tokenizer():
    """Token b is byte b, which a byte-level vocabulary spells as a printable character."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": 256, "content": "<|endoftext|>", "special": True, **flags}],
        "pre_tokenizer": bytewise,
        "decoder": bytewise,
        "model": {"type": "BPE", "vocab": vocabulary | {"<|endoftext|>": 256}, "merges": []},
    }


def write(folder="gpt2", weights=None, **config):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(CONFIG | config))
    Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer()))
    save_file(tensors() if weights is None else weights, Path(folder, "model.safetensors"))
    return str(folder)


LLAMA = {
    "model_type": "llama",
    "vocab_size": 261,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "hidden_size": 12,
    "head_dim": 4,
    "intermediate_size": 9,
    "max_position_embeddings": 64,
    "rope_theta": 50.0,
    "rms_norm_eps": 1e-3,
    "tie_word_embeddings": False,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
START, END, PAD, TURN = range(257, 261)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def llama_tensors(tied=False):
    shapes = {"model.embed_tokens": (261, 12), "model.norm": (12,)} | ({} if tied else {"lm_head": (261, 12)})
    block = {"input_layernorm": (12,), "post_attention_layernorm": (12,)}
    block |= {
        f"self_attn.{x}_proj": s
        for x, s in zip("qkvo", [(24, 12), (12, 12), (12, 12), (12, 24)], strict=True)
    }
    block |= {"mlp.gate_proj": (9, 12), "mlp.up_proj": (9, 12), "mlp.down_proj": (12, 9)}
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in block.items()}
    rng = np.random.default_rng(1)
    return {f"{name}.weight": rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def write_llama(folder="llama", weights=None, **config):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(LLAMA | config))
    weights = weights or llama_tensors(config.get("tie_word_embeddings", False))
    save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})
    return add_chat_tokenizer(folder)


def add_chat_tokenizer(folder):
    """It puts <go> before every text, and has one end token for a text and another for a turn."""
    described = tokenizer()
    for token, spelling in enumerate(("<go>", "<end>", "<pad>", "<turn>"), START):
        described["added_tokens"].append(described["added_tokens"][0] | {"id": token, "content": spelling})
        described["model"]["vocab"][spelling] = token
    single = [{"SpecialToken": {"id": "<go>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    described["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<go>": {"id": "<go>", "ids": [START], "tokens": ["<go>"]}},
    }
    specials = {"bos_token": "<go>", "eos_token": "<end>", "pad_token": "<pad>"}
    files = {
        "tokenizer.json": described,
        "tokenizer_config.json": specials | {"tokenizer_class": "PreTrainedTokenizerFast"},
        "generation_config.json": {"bos_token_id": START, "eos_token_id": [END, TURN], "pad_token_id": PAD},
    }
    for name, content in files.items():
        Path(folder, name).write_text(json.dumps(content))
    Path(folder, "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


def shard(folder, count=3):
    """Neighbouring tensors go to different files, so the parts of a fused matrix do too."""
    whole = load_file(Path(folder, "model.safetensors"))
    files = {
        name: f"model-{i % count + 1:05}-of-{count:05}.safetensors" for i, name in enumerate(sorted(whole))
    }
    for file in set(files.values()):
        save_file({name: whole[name] for name in whole if files[name] == file}, Path(folder, file))
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    Path(folder, "model.safetensors").unlink()
    return folder


LINE = "zwölf Boxer!\n"
SMALL = {"layers": 1, "heads": 2, "width": 32, "context": 8}


def trained(out, recipe="gpt", **settings):
    recipe_trainer(recipe_settings(recipe, warmup_steps=0, **settings)).fit(out)
    return str(out)


def sample(capsys, *arguments):
    capsys.readouterr()
    assert main(["sample", *arguments]) == 0
    return capsys.readouterr().out
