"""Llama in Hugging Face's format. Its matrices are (out, in), and it keeps apart those that we fuse.

Our qkv holds the query, key and value matrices group by group, and our `up` is [gate | up].
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from minitrain import models, nn
from minitrain.errors import UsageError
from minitrain.interop.huggingface.config import Config
from minitrain.nn.arrays import Array, LazyWeights
from minitrain.nn.rotary import Scaling

BODY, EMBEDDING = "model.", "model.embed_tokens.weight"
NOT_WEIGHTS = (".rotary_emb.inv_freq",)  # The rotary frequencies, which older files hold.

_SIZES = {
    "vocabulary": "vocab_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "width": "hidden_size",
    "ffn_width": "intermediate_size",
}
# What else config.json can change about the computation, and the values that mean ours. The first is the default.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
}
_ABSENT: dict[str, tuple[Any, ...]] = {
    "partial_rotary_factor": (1, None),
    "rope_interleaved": (False,),
    "sliding_window": (None,),
}
_FACTORS = ("factor", "low_freq_factor", "high_freq_factor")
_FIRST_CONTEXT = "original_max_position_embeddings"


def shape_from(config: Config) -> dict[str, Any]:
    """The arguments of `models.llama`, and the `context` that it knows. The defaults are transformers'."""
    shape: dict[str, Any] = {ours: config.size(theirs) for ours, theirs in _SIZES.items()}
    config.require(_FIXED | _ABSENT | {"tie_word_embeddings": (False, True)})
    context = config.size("max_position_embeddings", 2048)
    theta, scaling = _rotary(config, context)
    return shape | {
        "kv_heads": config.size("num_key_value_heads", shape["heads"]),
        "head_dim": config.size("head_dim", shape["width"] // shape["heads"]),
        "rope_theta": theta,
        "rope_scaling": scaling,
        "norm_eps": config.amount("rms_norm_eps", 1e-6),
        "tied": bool(config.fields.get("tie_word_embeddings")),
        "context": context,
    }


def _rotary(config: Config, context: int) -> tuple[float, Scaling | None]:
    """transformers 4 writes rope_theta and rope_scaling. Version 5 writes both into rope_parameters."""
    key = "rope_scaling" if config.fields.get("rope_scaling") else "rope_parameters"
    if not isinstance(fields := config.fields.get(key) or {}, dict):
        raise UsageError(f"the {key} of {config.source} must be a JSON object")
    rotary = Config({"rope_type": fields.get("type", "default"), **fields}, config.source)
    rotary.require(_ABSENT | {"rope_type": ("default", "llama3")})
    theta = (rotary if "rope_theta" in fields else config).amount("rope_theta", 10_000)
    if rotary.fields["rope_type"] == "default":
        return theta, None
    factor, low, high = map(rotary.amount, _FACTORS)
    if low > high:
        raise UsageError(f"{config.source} has a low_freq_factor above its high_freq_factor")
    return theta, (factor, low, high, rotary.size(_FIRST_CONTEXT, context))


def config_for(shape: Mapping[str, Any], dropout: float) -> dict[str, Any]:
    """The rotary fields are those of transformers 4, which version 5 reads too."""
    scaling = shape["rope_scaling"] and dict(
        zip((*_FACTORS, _FIRST_CONTEXT), shape["rope_scaling"], strict=True)
    )
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        **{theirs: shape[ours] for ours, theirs in _SIZES.items()},
        **{key: values[0] for key, values in _FIXED.items()},
        "num_key_value_heads": shape["kv_heads"],
        "head_dim": shape["head_dim"],
        "rope_theta": shape["rope_theta"],
        "rope_scaling": scaling and {"rope_type": "llama3", **scaling},
        "rms_norm_eps": shape["norm_eps"],
        "tie_word_embeddings": shape["tied"],
        "max_position_embeddings": shape["context"],
        "attention_dropout": dropout,
    }


def model_for(shape: Mapping[str, Any], dropout: float = 0.0) -> nn.Sequential:
    return models.llama(
        **{name: value for name, value in shape.items() if name != "context"}, dropout=dropout
    )


def shape_of(layers: Mapping[str, Any], context: int) -> dict[str, Any]:
    """The inverse of `model_for`, from a model's `named_layers()`."""
    attention, embedding = layers["block1.attention.branch.heads"], layers["tokens"].weight
    return {
        "vocabulary": embedding.shape[0],
        "layers": sum(name.endswith(".attention") for name in layers),
        "heads": attention.heads,
        "width": embedding.shape[1],
        "ffn_width": layers["block1.mlp.branch.down"].weight.shape[0],
        "kv_heads": attention.kv_heads,
        "head_dim": layers["block1.attention.branch.out"].weight.shape[0] // attention.heads,
        "rope_theta": attention.theta,
        "rope_scaling": attention.scaling,
        "norm_eps": layers["norm"].eps,
        "tied": layers["head"].weight is embedding,
        "context": context,
    }


def their_names(shape: Mapping[str, Any]) -> list[str]:
    return [name for parts in _parts(shape).values() for name in parts]


def to_ours(tensors: Mapping[str, Array], shape: Mapping[str, Any]) -> LazyWeights:
    parts = _parts(shape)

    def part(name: str, rows: int | None) -> Array:
        tensor = tensors[name]
        if rows and tensor.shape != (rows, shape["width"]):
            raise UsageError(f"{name} is {tensor.shape}, but config.json calls for {(rows, shape['width'])}")
        return tensor

    def read(name: str) -> Array:
        tensor, *others = (part(theirs, rows) for theirs, rows in parts[name].items())
        if others:
            by_group = [each.reshape(_groups(name, shape), -1, shape["width"]) for each in (tensor, *others)]
            tensor = np.concatenate(by_group, axis=1).reshape(-1, shape["width"])
        return tensor.T if name.startswith("block") else tensor

    return LazyWeights(parts, read)


def to_theirs(weights: Mapping[str, Array], shape: Mapping[str, Any]) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    for name, parts in _parts(shape).items():
        tensor = weights[name].T if name.startswith("block") else weights[name]
        pieces, groups = [tensor], _groups(name, shape)
        if len(parts) > 1:
            ends = np.cumsum([rows or 0 for rows in parts.values()]) // groups
            by_group = np.split(tensor.reshape(groups, -1, shape["width"]), ends[:-1], axis=1)
            pieces = [each.reshape(-1, shape["width"]) for each in by_group]
        tensors.update(zip(parts, pieces, strict=True))
    return tensors


def _groups(name: str, shape: Mapping[str, Any]) -> int:
    return int(shape["kv_heads"]) if name.endswith("qkv.weight") else 1


def _parts(shape: Mapping[str, Any]) -> dict[str, dict[str, int | None]]:
    """For each of our parameters, their tensors that make it up. If there are several, with their rows."""
    queries, keys = shape["heads"] * shape["head_dim"], shape["kv_heads"] * shape["head_dim"]
    hidden = shape["ffn_width"]
    in_a_block: dict[str, dict[str, int | None]] = {
        "attention.branch.norm": {"input_layernorm": None},
        "attention.branch.qkv": {
            "self_attn.q_proj": queries,
            "self_attn.k_proj": keys,
            "self_attn.v_proj": keys,
        },
        "attention.branch.out": {"self_attn.o_proj": None},
        "mlp.branch.norm": {"post_attention_layernorm": None},
        "mlp.branch.up": {"mlp.gate_proj": hidden, "mlp.up_proj": hidden},
        "mlp.branch.down": {"mlp.down_proj": None},
    }
    parts: dict[str, dict[str, int | None]] = {"tokens.weight": {EMBEDDING: None}}
    for index in range(shape["layers"]):
        for ours, theirs in in_a_block.items():
            parts[f"block{index + 1}.{ours}.weight"] = {
                f"{BODY}layers.{index}.{name}.weight": rows for name, rows in theirs.items()
            }
    parts["norm.weight"] = {f"{BODY}norm.weight": None}
    return parts | ({} if shape["tied"] else {"head.weight": {"lm_head.weight": None}})
