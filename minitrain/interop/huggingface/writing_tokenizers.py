"""A tokenizer as the files that transformers 4 and 5 read alike."""

import json
from typing import Any

from minitrain.data.text.tokenizing import END, Characters
from minitrain.interop.huggingface.hub import CHAT_TEMPLATE, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG
from minitrain.interop.huggingface.tokenizer import ROLES, PublishedTokenizer

# An id that is None is written too, or transformers would take its architecture's default.
NO_SPECIAL_IDS: dict[str, Any] = {f"{role}_id": None for role in ROLES}
_FOR_EVERY_TOKENIZER = {
    "tokenizer_class": "PreTrainedTokenizerFast",  # It takes tokenizer.json as it is.
    "model_input_names": ["input_ids", "attention_mask"],  # GPT-2 would embed token_type_ids too.
    "clean_up_tokenization_spaces": False,
}


def portable_files(tokenizer: PublishedTokenizer | Characters, context: int) -> dict[str, dict[str, Any]]:
    """What each JSON file holds, by its name."""
    files = _of_characters(tokenizer) if isinstance(tokenizer, Characters) else _of_published(tokenizer)
    given = {key: value for key, value in files[TOKENIZER_CONFIG].items() if value is not None}
    return files | {TOKENIZER_CONFIG: _FOR_EVERY_TOKENIZER | {"model_max_length": context} | given}


def _of_published(tokenizer: PublishedTokenizer) -> dict[str, dict[str, Any]]:
    config = {key: tokenizer.config.get(key) for key in ("padding_side", "truncation_side", "chat_template")}
    config["chat_template"] = tokenizer.files.get(CHAT_TEMPLATE, config["chat_template"])
    extra = tokenizer.config.get("additional_special_tokens") or tokenizer.config.get("extra_special_tokens")
    if isinstance(extra, list):
        config["additional_special_tokens"] = [
            one["content"] if isinstance(one, dict) else one for one in extra
        ]

    # `_from_model_config` would let transformers overwrite these from config.json.
    generation = {key: value for key, value in tokenizer.generation_config.items() if key[:1] != "_"}
    generation |= {f"{role}_id": tokenizer.token_id(tokenizer.special_tokens.get(role)) for role in ROLES}
    if len(tokenizer.stop_tokens) > 1:
        generation["eos_token_id"] = sorted(tokenizer.stop_tokens)
    return {
        TOKENIZER: json.loads(tokenizer.files[TOKENIZER]),
        TOKENIZER_CONFIG: tokenizer.special_tokens | config,
        GENERATION_CONFIG: generation,
    }


def _of_characters(tokenizer: Characters) -> dict[str, dict[str, Any]]:
    """One token per character. Its unknown token is not in the vocabulary, so other text is refused."""
    split = {"type": "Split", "pattern": {"Regex": r"[\s\S]"}, "behavior": "Isolated", "invert": False}
    end = None if tokenizer.end_token is None else END
    return {
        TOKENIZER: {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": split,
            "model": {"type": "WordLevel", "vocab": tokenizer.tokens, "unk_token": "[UNK]"},
            "decoder": {"type": "Fuse"},
        },
        TOKENIZER_CONFIG: {"eos_token": end, "chat_template": tokenizer.chat_template},
        GENERATION_CONFIG: NO_SPECIAL_IDS | {"eos_token_id": tokenizer.end_token},
    }
