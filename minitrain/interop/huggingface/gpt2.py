"""GPT-2 in Hugging Face's format. It is `models.gpt` under other names: its matrices are (in, out) too."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from minitrain import nn
from minitrain.errors import UsageError
from minitrain.interop.huggingface.hub import HUB, model_file
from minitrain.nn.arrays import Array
from minitrain.runs.folder import CHECKPOINT, CONFIG, read_json
from minitrain.runs.stored_weights import StoredWeights

WEIGHTS, TOKENIZER = "model.safetensors", "tokenizer.json"

SHAPE = {
    "vocabulary": "vocab_size",
    "layers": "n_layer",
    "heads": "n_head",
    "width": "n_embd",
    "context": "n_positions",
}
# What else config.json can change about the computation, and the values that mean ours. The first is the default.
COMPUTATION: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
}
_IN_A_BLOCK = {
    "attention.branch.norm": "ln_1",
    "attention.branch.qkv": "attn.c_attn",
    "attention.branch.out": "attn.c_proj",
    "mlp.branch.norm": "ln_2",
    "mlp.branch.up": "mlp.c_fc",
    "mlp.branch.down": "mlp.c_proj",
}


def gpt2_names(layers: int) -> dict[str, str]:
    """Their name for each of our parameters. Some files have "transformer." in front of all of them."""
    modules = {
        f"block{index + 1}.{ours}": f"h.{index}.{theirs}"
        for index in range(layers)
        for ours, theirs in _IN_A_BLOCK.items()
    } | {"norm": "ln_f"}
    return {"tokens.weight": "wte.weight", "positions.weight": "wpe.weight"} | {
        f"{ours}.{kind}": f"{theirs}.{kind}"
        for ours, theirs in modules.items()
        for kind in ("weight", "bias")
    }


def is_gpt2_source(source: str | Path) -> bool:
    """Whether it is `hf:NAME` or a folder in Hugging Face's format. `gpt2_shape` refuses other models."""
    if str(source).startswith(HUB):
        return True
    folder = Path(source)
    if not (folder / CONFIG).is_file() or (folder / CHECKPOINT).exists():
        return False
    return "model_type" in read_json(folder / CONFIG)


def gpt2_shape(source: str | Path) -> dict[str, int]:
    """The arguments of `models.gpt`: vocabulary, layers, heads, width and context."""
    config = read_json(required_file(source, CONFIG))
    if config.get("model_type") != "gpt2":
        raise UsageError(
            f"{source} is a model of type {config.get('model_type')!r}; only 'gpt2' can be loaded"
        )
    for key in SHAPE.values():
        if type(config.get(key)) is not int or config[key] < 1:
            raise UsageError(f"the {CONFIG} of {source} needs a positive whole number as {key}")
    for key, ours in (COMPUTATION | {"n_inner": (None, 4 * config["n_embd"])}).items():
        if config.get(key, ours[0]) not in ours:
            raise UsageError(
                f"{source} has {key} = {json.dumps(config[key])}, and minitrain's GPT computes only what "
                f"GPT-2's {json.dumps(ours[0])} means"
            )
    return {ours: config[theirs] for ours, theirs in SHAPE.items()}


def gpt2_weights(source: str | Path, context: int | None = None) -> StoredWeights:
    """The tensors by our names, read one at a time. A shorter `context` keeps the first positions."""
    names = gpt2_names(gpt2_shape(source)["layers"])
    path = required_file(source, WEIGHTS)
    try:
        with safe_open(path, "np") as file:
            keys = {key.removeprefix("transformer."): key for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise UsageError(f"{path} is damaged, or not downloaded whole: {error}") from error

    def stored(name: str) -> Array:
        with safe_open(path, "np") as file:  # Anew each time: what is read of an open file stays resident.
            tensor: Array = file.get_tensor(keys[name])
        return tensor.astype(np.float32) if tensor.itemsize == 2 else tensor

    masks = {key for key in keys if key.endswith((".attn.bias", ".attn.masked_bias"))}
    if missing := [name for name in names.values() if name not in keys]:
        raise UsageError(f"{source} lacks {missing[0]}, which its {CONFIG} calls for")
    if unknown := sorted(keys.keys() - names.values() - masks - {"lm_head.weight"}):
        raise UsageError(f"{source} has {unknown[0]}, which is no part of the GPT-2 in its {CONFIG}")
    if "lm_head.weight" in keys and not np.array_equal(stored("lm_head.weight"), stored("wte.weight")):
        raise UsageError(
            f"{source} has a head of its own, and minitrain's GPT ties its head to the embedding"
        )
    return StoredWeights(
        names, lambda name: stored(names[name])[: context if name == "positions.weight" else None]
    )


def gpt2_weights_for(source: str | Path, model: nn.Layer) -> StoredWeights:
    """As many positions as `model` has. No tensor's shape shows the number of heads, so it is checked here."""
    heads = gpt2_shape(source)["heads"]
    for name, layer in model.named_layers().items():
        if isinstance(ours := getattr(layer, "heads", None), int) and ours != heads:
            raise UsageError(f"{source} has {heads} heads, but the model's {name} has {ours}")
    positions = model.named_parameters().get("positions.weight")
    return gpt2_weights(source, positions.shape[0] if positions else None)


def required_file(source: str | Path, name: str) -> Path:
    if (path := model_file(source, name)) is None:
        saver = "tokenizer" if name == TOKENIZER else "model"
        raise UsageError(
            f"{source} has no {name}; in transformers, {saver}.save_pretrained(FOLDER) writes one"
        )
    return path
