"""A GPT-2 folder small enough to make in a test, spelled out as the published ones are."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from minitrain.interop.huggingface.reading import read_published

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


def weights_of(source):
    return read_published(source).weights()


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
