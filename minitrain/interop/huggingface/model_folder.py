"""Write a GPT as a folder that transformers loads with `from_pretrained`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors.numpy import save

from minitrain.errors import UsageError
from minitrain.files import to_json, write_bytes, write_text
from minitrain.interop.huggingface.gpt2 import (
    COMPUTATION,
    SHAPE,
    TOKENIZER,
    WEIGHTS,
    gpt2_names,
    is_gpt2_source,
)
from minitrain.nn.arrays import Array
from minitrain.runs.folder import CONFIG, read_json

_TOKENIZER_CONFIG, _END_OF_TEXT = "tokenizer_config.json", "<|endoftext|>"


def write_gpt2_folder(
    folder: Path,
    weights: Mapping[str, Array],
    shape: Mapping[str, int],
    tokenizer: dict[str, Any] | None = None,
    *,
    dropout: float = 0.0,
    overwrite: bool = False,
) -> dict[str, Array]:
    """Return the tensors written. `shape` is like `gpt2_shape`'s, and `tokenizer` is what tokenizer.json holds."""
    _claim(folder, overwrite)
    tensors = {f"transformer.{theirs}": weights[ours] for ours, theirs in gpt2_names(shape["layers"]).items()}
    special = {token["content"]: token["id"] for token in (tokenizer or {}).get("added_tokens", ())}
    config = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        **{theirs: shape[ours] for ours, theirs in SHAPE.items()},
        **{key: values[0] for key, values in COMPUTATION.items()},
        **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), dropout),
        **dict.fromkeys(("bos_token_id", "eos_token_id"), special.get(_END_OF_TEXT)),
        "dtype": tensors["transformer.wte.weight"].dtype.name,
        "minitrain": True,  # The mark of an export, which a later one may replace.
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_bytes(folder / WEIGHTS, save(tensors, {"format": "pt"}))
    write_text(folder / CONFIG, to_json(config, indent=2))
    if tokenizer is None:
        for name in (TOKENIZER, _TOKENIZER_CONFIG):  # An earlier model's would pass for this one's.
            (folder / name).unlink(missing_ok=True)
        return tensors
    # This class takes tokenizer.json as it is. GPT-2's own would read any vocabulary as bytes.
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": shape["context"]}
    ends = dict.fromkeys(("bos_token", "eos_token"), _END_OF_TEXT) if _END_OF_TEXT in special else {}
    write_text(folder / _TOKENIZER_CONFIG, to_json(about | ends, indent=2))
    write_text(folder / TOKENIZER, json.dumps(tokenizer))
    return tensors


def character_tokenizer(characters: Sequence[str]) -> dict[str, Any]:
    """A tokenizer.json with one token a character. Its unknown token is not in it, so such text is refused."""
    split = {"type": "Split", "pattern": {"Regex": r"[\s\S]"}, "behavior": "Isolated", "invert": False}
    vocabulary = {character: token for token, character in enumerate(characters)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": split,
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
        "decoder": {"type": "Fuse"},
    }


def _claim(folder: Path, overwrite: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file; give --to a folder, or a name that ends in .safetensors")
    if (folder / CONFIG).exists() and not is_gpt2_source(folder):
        raise UsageError(
            f"{folder} has a {CONFIG} that is no model's, and would lose it; choose another --to"
        )
    is_export = is_gpt2_source(folder) and "minitrain" in read_json(folder / CONFIG)
    if any(folder.iterdir()) and not (is_export or overwrite):
        raise UsageError(
            f"{folder} is not empty and is no minitrain export; give --overwrite to write into it"
        )
