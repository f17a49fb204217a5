"""GPT-2 in Hugging Face's format. It is `models.gpt` under other names: its matrices are (in, out) too."""

from collections.abc import Mapping
from typing import Any

from minitrain import models, nn
from minitrain.interop.huggingface.config import Config
from minitrain.nn.arrays import Array, LazyWeights

BODY, EMBEDDING = "transformer.", "transformer.wte.weight"
NOT_WEIGHTS = (".attn.bias", ".attn.masked_bias")  # The causal mask, which older files hold.

_SIZES = {
    "vocabulary": "vocab_size",
    "layers": "n_layer",
    "heads": "n_head",
    "width": "n_embd",
    "context": "n_positions",
}
# What else config.json can change about the computation, and the values that mean ours. The first is the default.
_FIXED: dict[str, tuple[Any, ...]] = {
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


def shape_from(config: Config) -> dict[str, Any]:
    """The arguments of `models.gpt`."""
    shape = {ours: config.size(theirs) for ours, theirs in _SIZES.items()}
    config.require(_FIXED | {"n_inner": (None, 4 * shape["width"])})
    return shape


def config_for(shape: Mapping[str, Any], dropout: float) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        **{theirs: shape[ours] for ours, theirs in _SIZES.items()},
        **{key: values[0] for key, values in _FIXED.items()},
        **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), dropout),
    }


def model_for(shape: Mapping[str, Any], dropout: float = 0.0) -> nn.Sequential:
    return models.gpt(**shape, dropout=dropout)


def shape_of(layers: Mapping[str, Any], context: int) -> dict[str, Any]:
    """The inverse of `model_for`, from a model's `named_layers()`. Its table of positions decides the context."""
    vocabulary, width = layers["tokens"].weight.shape
    return {
        "vocabulary": vocabulary,
        "layers": sum(name.endswith(".attention") for name in layers),
        "heads": layers["block1.attention.branch.heads"].heads,
        "width": width,
        "context": layers["positions"].weight.shape[0],
    }


def their_names(shape: Mapping[str, Any]) -> list[str]:
    return list(_names(shape).values())


def to_ours(tensors: Mapping[str, Array], shape: Mapping[str, Any]) -> LazyWeights:
    """A shape with a shorter context than the file's takes the first positions."""
    names, rows = _names(shape), {"positions.weight": shape["context"]}
    return LazyWeights(names, lambda name: tensors[names[name]][: rows.get(name)])


def to_theirs(weights: Mapping[str, Array], shape: Mapping[str, Any]) -> dict[str, Array]:
    return {theirs: weights[ours] for ours, theirs in _names(shape).items()}


def _names(shape: Mapping[str, Any]) -> dict[str, str]:
    """Their name for each of our parameters."""
    modules = {
        f"block{index + 1}.{ours}": f"h.{index}.{theirs}"
        for index in range(shape["layers"])
        for ours, theirs in _IN_A_BLOCK.items()
    } | {"norm": "ln_f"}
    return {"tokens.weight": EMBEDDING, "positions.weight": f"{BODY}wpe.weight"} | {
        f"{ours}.{kind}": f"{BODY}{theirs}.{kind}"
        for ours, theirs in modules.items()
        for kind in ("weight", "bias")
    }
