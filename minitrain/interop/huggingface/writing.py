"""Write a model as a folder that transformers 4 and 5 load with `from_pretrained`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minitrain.errors import UsageError
from minitrain.files import write_text
from minitrain.interop.huggingface import hub
from minitrain.interop.huggingface.reading import FORMATS, is_published
from minitrain.interop.huggingface.tokenizer import ROLES, Tokenizer
from minitrain.interop.safetensors_file import write_tensors
from minitrain.nn.arrays import Array
from minitrain.runs.folder import CONFIG

# What transformers would read of an earlier model in the same folder, and take for this one's.
_LEFTOVERS = (
    *hub.TOKENIZER_FILES,
    *(hub.WEIGHTS_INDEX, "model-*-of-*.safetensors", "adapter_config.json"),
    *("added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model"),
)


def write_folder(
    folder: Path,
    architecture: str,
    shape: Mapping[str, Any],
    weights: Mapping[str, Array],
    tokenizer: Tokenizer | None = None,
    *,
    dropout: float = 0.0,
    overwrite: bool = False,
) -> dict[str, Array]:
    """`architecture` and `shape` are as in `Published`. Returns the tensors as written."""
    _require_free(folder, overwrite)
    layout = FORMATS[architecture]
    tensors: dict[str, Array] = layout.to_theirs(weights, shape)
    ids = _special_ids(tokenizer)
    config = layout.config_for(shape, dropout) | ids | {"dtype": tensors[layout.EMBEDDING].dtype.name}
    files = {CONFIG: _json(config)}
    if tokenizer:
        generation = {key: value for key, value in tokenizer.generation_config.items() if key[:1] != "_"}
        files[hub.GENERATION_CONFIG] = _json(generation | ids)
        files[hub.TOKENIZER_CONFIG] = _json(_tokenizer_config(tokenizer, shape["context"]))
        files[hub.TOKENIZER] = tokenizer.files[hub.TOKENIZER]

    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / hub.WEIGHTS, tensors, {})
    for name, text in files.items():
        write_text(folder / name, text)
    for path in [path for pattern in _LEFTOVERS for path in folder.glob(pattern) if path.name not in files]:
        path.unlink()
    return tensors


def character_tokenizer(characters: str, chat_template: str | None = None) -> Tokenizer:
    """One token per character. Its unknown token is not in the vocabulary, so other text is refused."""
    split = {"type": "Split", "pattern": {"Regex": r"[\s\S]"}, "behavior": "Isolated", "invert": False}
    vocabulary = {character: token for token, character in enumerate(characters)}
    described = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": split,
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
        "decoder": {"type": "Fuse"},
    }
    config = {"chat_template": chat_template}
    return Tokenizer({hub.TOKENIZER: json.dumps(described), hub.TOKENIZER_CONFIG: _json(config)}, "the run")


def _special_ids(tokenizer: Tokenizer | None) -> dict[str, Any]:
    """An id that is None is written too, or transformers would take its architecture's default."""
    if tokenizer is None:
        return {f"{role}_id": None for role in ROLES}
    ids: dict[str, Any] = {
        f"{role}_id": tokenizer.token_id(tokenizer.special_tokens.get(role)) for role in ROLES
    }
    return ids | ({"eos_token_id": sorted(tokenizer.stop_tokens)} if len(tokenizer.stop_tokens) > 1 else {})


def _tokenizer_config(tokenizer: Tokenizer, context: int) -> dict[str, Any]:
    """Only what both versions of transformers read alike."""
    kept = {key: tokenizer.config.get(key) for key in ("padding_side", "truncation_side", "chat_template")}
    kept["chat_template"] = tokenizer.files.get(hub.CHAT_TEMPLATE, kept["chat_template"])
    extra = tokenizer.config.get("additional_special_tokens") or tokenizer.config.get("extra_special_tokens")
    if isinstance(extra, list):
        kept["additional_special_tokens"] = [
            each["content"] if isinstance(each, dict) else each for each in extra
        ]
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",  # It takes tokenizer.json as it is.
        "model_input_names": ["input_ids", "attention_mask"],  # GPT-2 would embed token_type_ids too.
        "model_max_length": context,
        "clean_up_tokenization_spaces": False,
        **tokenizer.special_tokens,
        **{key: value for key, value in kept.items() if value is not None},
    }


def _require_free(folder: Path, overwrite: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file; name a folder, or a file that ends in .safetensors")
    if (folder / CONFIG).exists() and not is_published(folder):
        raise UsageError(
            f"{folder} has a {CONFIG} that is no model's, and would lose it; name another folder"
        )
    if any(folder.iterdir()) and not overwrite:
        raise UsageError(f"{folder} is not empty; give --overwrite to replace the model in it")


def _json(value: Mapping[str, Any]) -> str:
    return json.dumps(value, indent=2) + "\n"
