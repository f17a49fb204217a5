"""The tokenizer that a model in Hugging Face's format brings, with its special tokens and its chat template."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from minitrain.errors import UsageError, import_extra
from minitrain.interop.huggingface.hub import (
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    local_folder,
)
from minitrain.interop.safetensors_file import SUFFIX, metadata_of
from minitrain.nn.arrays import Array
from minitrain.runs.folder import CONFIG, TOKENIZER_FOLDER, json_object, read_json

ROLES = ("bos_token", "eos_token", "pad_token")  # The start of a text, its end, and padding.
_GPT2_DEFAULT = "<|endoftext|>"


class PublishedTokenizer:
    """`files` is the text of each of `TOKENIZER_FILES` that the model has. `source` names them in messages."""

    def __init__(self, files: Mapping[str, str], source: str | Path) -> None:
        self.files, self.source = files, source
        self.config = self._json(SPECIAL_TOKENS) | self._json(TOKENIZER_CONFIG)
        self.generation_config = self._json(GENERATION_CONFIG)
        library = import_extra("tokenizers", "a published model's tokenizer")
        try:
            described = library.Tokenizer.from_str(files[TOKENIZER])
        except Exception as error:  # It raises nothing narrower.
            raise UsageError(f"{source}: {TOKENIZER} is damaged: {error}") from error
        # A file may ask for texts to be cut or padded to one length. Versions before 1.0 have no `compile`.
        if hasattr(described, "compile"):
            described.truncation = described.padding = None
            self._tokenizer = described.compile()
        else:
            described.no_truncation()
            described.no_padding()
            self._tokenizer = described

    def encode(self, text: str) -> Array:
        """Adds no token of its own. The spelling of a special token in the text becomes that token."""
        return np.array(self._ids(text, add_special_tokens=False), np.int32)

    def decode(self, tokens: Iterable[int]) -> str:
        """Bytes that are not yet a whole character come out as U+FFFD."""
        return str(self._tokenizer.decode([int(token) for token in tokens], skip_special_tokens=False))

    def chat_text(self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = False) -> str:
        """The text has its start token already. A generation prompt opens the assistant's turn."""
        from minitrain.interop.huggingface.chat_template import render  # Few runs need Jinja.

        if self.chat_template is None:
            raise UsageError(f"the tokenizer of {self.source} has no chat template")
        variables = {"add_generation_prompt": add_generation_prompt, **self.special_tokens}
        return render(self.chat_template, messages, **variables)

    def token_id(self, spelling: str | None) -> int | None:
        return None if spelling is None else self._tokenizer.token_to_id(spelling)

    @cached_property
    def size(self) -> int:
        """One more than its largest token."""
        return int(max(self._tokenizer.get_vocab().values(), default=-1)) + 1

    @cached_property
    def start_token(self) -> int | None:
        """The token that transformers puts in front of every text, if there is one."""
        if not self._ids("", add_special_tokens=True):
            return None
        first = self._ids("a", add_special_tokens=True)[0]
        return None if [first] == self._ids("a", add_special_tokens=False)[:1] else first

    @cached_property
    def end_token(self) -> int | None:
        """The token that ends a text in training."""
        return self.token_id(self.special_tokens.get("eos_token"))

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """The tokens that end sampling. A chat model may have one for a text and another for a turn."""
        ends = [] if self.end_token is None else [self.end_token]
        return frozenset(ends + self._generation_ids("eos_token"))

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The spelling of each, by role. Where the tokenizer's files name none, the model's ids decide."""
        default = self.token_id(_GPT2_DEFAULT) is not None
        spellings = dict.fromkeys(("bos_token", "eos_token"), _GPT2_DEFAULT) if default else {}
        for role in ROLES:
            if ids := self._generation_ids(role):
                spellings[role] = self._tokenizer.id_to_token(ids[0])
        for role, token in self.config.items():
            spelling = token.get("content") if isinstance(token, dict) else token
            if role.endswith("_token") and isinstance(spelling, str):
                spellings[role] = spelling
        return spellings

    @cached_property
    def chat_template(self) -> str | None:
        template = self.files.get(CHAT_TEMPLATE, self.config.get("chat_template"))
        match template:
            case str() | None:
                return template
            case [*named] if all(isinstance(each, dict) for each in named):
                return next((each.get("template") for each in named if each.get("name") == "default"), None)
        raise UsageError(f"{self.source}: {TOKENIZER_CONFIG} is damaged: its chat_template is no text")

    def _generation_ids(self, role: str) -> list[int]:
        """A config may hold one id or several, and GPT-2's default of 50256 whatever its vocabulary."""
        given = self.generation_config.get(f"{role}_id")
        ids = [] if given is None else given if isinstance(given, list) else [given]
        if any(type(token) is not int for token in ids):
            raise UsageError(f"{self.source} has {role}_id = {json.dumps(given)}, which is no whole number")
        return [token for token in ids if token >= 0 and self._tokenizer.id_to_token(token) is not None]

    def _ids(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:
            raise UsageError(
                f"the text has a character that the tokenizer of {self.source} has no token for ({error})"
            ) from error

    def _json(self, name: str) -> dict[str, Any]:
        return json_object(self.files.get(name, "{}"), f"{self.source}: {name}")


def load_tokenizer(source: str | Path) -> PublishedTokenizer:
    """Of `hf:NAME`, of a folder in Hugging Face's format, or the copy that a run or its export keeps."""
    if files := tokenizer_files(source):
        return PublishedTokenizer(files, source)
    raise UsageError(
        f"{source} has no {TOKENIZER}. In transformers, AutoTokenizer.from_pretrained(FOLDER)"
        ".save_pretrained(FOLDER) makes one from vocab.json and merges.txt, or from tokenizer.model"
    )


def tokenizer_files(source: str | Path) -> dict[str, str]:
    """The text of each of its files by name, or nothing if it has no tokenizer."""
    folder = local_folder(source)
    if folder.suffix.lower() == SUFFIX and folder.is_file():
        return {name: text for name, text in metadata_of(folder).items() if name in TOKENIZER_FILES}
    if not (folder / TOKENIZER).is_file():
        folder /= TOKENIZER_FOLDER
    if not (folder / TOKENIZER).is_file():
        return {}
    files = {name: _text_of(folder / name) for name in TOKENIZER_FILES if (folder / name).is_file()}
    if GENERATION_CONFIG not in files and (folder / CONFIG).is_file():
        config = read_json(folder / CONFIG)
        files[GENERATION_CONFIG] = json.dumps({f"{role}_id": config.get(f"{role}_id") for role in ROLES})
    return files


def _text_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is damaged: it is not UTF-8 text") from error
