"""Rows of a JSON Lines file: a `text`, a `prompt` with its `completion`, or the `messages` of a conversation."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minitrain.data.text.tokenizing import Message
from minitrain.errors import UsageError, naming

_FORMS = (("text",), ("prompt", "completion"), ("messages",))
_ROLES = ("system", "developer", "user", "assistant", "tool")
_EXPECTED = 'an object with "text", with "prompt" and "completion", or with "messages"'
_NO_LIST = f"each line must hold {_EXPECTED}, with no list around the rows"


@dataclass(frozen=True)
class Row:
    """Two strings, or two lists of messages. The model learns the completion; of messages, the assistant's."""

    where: str  # The file and the line.
    prompt: str | list[Message]
    completion: str | list[Message]
    unused_keys: tuple[str, ...]


def read_rows(path: Path) -> Iterator[Row]:
    """Blank lines are skipped. Any other line that is no row is an error that names it."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            # Files that were joined with cat have byte-order marks in the middle.
            if line := line.strip().lstrip("\ufeff"):
                where = f"{path}, line {number}"
                with naming(where):
                    yield _row(where, _parsed(line))


def _parsed(line: str) -> dict[str, Any]:
    try:
        line.encode()
        value = json.loads(line, object_pairs_hook=_with_unique_keys)
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            "it is not UTF-8 text, or has half of a character; save the file as UTF-8"
        ) from error
    except (json.JSONDecodeError, RecursionError) as error:
        if "\0" in line:
            raise UsageError("it has zero bytes, as UTF-16 does; save the file as UTF-8") from error
        if line.startswith("["):
            raise UsageError(_NO_LIST) from error
        cause = f" ({error.msg}, at column {error.colno})" if isinstance(error, json.JSONDecodeError) else ""
        raise UsageError(f"it is not valid JSON{cause}. Each line must hold {_EXPECTED}") from error
    if not isinstance(value, dict):
        raise UsageError(_NO_LIST)
    # A table with several forms of row is saved with null in the cells that a row does not use.
    return {key: item for key, item in value.items() if item is not None}


def _with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, item in pairs:
        if value.setdefault(key, item) != item:
            raise UsageError(f"it has the key {key!r} twice")
    return value


def _row(where: str, value: dict[str, Any]) -> Row:
    forms = [form for form in _FORMS if all(key in value for key in form)]
    if not forms:
        raise UsageError(f"it must be {_EXPECTED}, but its keys are {list(value)}")
    if len(forms) > 1:
        raise UsageError(f'it has both "{forms[0][-1]}" and "{forms[1][-1]}"; keep the one to train on')
    (form,) = forms
    unused = tuple(key for key in value if key not in form)
    if form == ("text",):
        if not (isinstance(value["text"], str) and value["text"]):
            raise UsageError('its "text" must be a string that is not empty')
        return Row(where, "", value["text"], unused)
    prompt, completion = (value["prompt"], value["completion"]) if len(form) == 2 else ([], value["messages"])
    if isinstance(prompt, str) and isinstance(completion, str):
        return Row(where, prompt, completion, unused)
    if not (isinstance(prompt, list) and isinstance(completion, list)):
        raise UsageError(
            'its "prompt" and "completion" must both be strings, or both be lists of messages'
            if len(form) == 2
            else 'its "messages" must be a list'
        )
    for number, message in enumerate(prompt + completion, 1):
        _check_message(number, message)
    if not any(map(is_answer, completion)):
        raise UsageError("it has no message from the assistant to learn")
    return Row(where, prompt, completion, unused)


def is_answer(message: Message) -> bool:
    """A "weight" of 0 marks an answer that is not to be learned, as in OpenAI's files."""
    return bool(message["role"] == "assistant" and message.get("weight") != 0)


def _check_message(number: int, message: object) -> None:
    if not (isinstance(message, dict) and isinstance(message.get("content"), str)):
        raise UsageError(f'message {number} must be like {{"role": "user", "content": "Hello"}}')
    if message.get("role") not in _ROLES:
        raise UsageError(f"message {number} has the role {message.get('role')!r}; use {', '.join(_ROLES)}")
