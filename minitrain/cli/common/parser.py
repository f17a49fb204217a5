"""An argument parser that suggests what a mistyped flag or command was meant to be."""

import argparse
import difflib
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from minitrain.errors import UsageError

_ZERO_STAGES = ("ddp", "zero1", "zero2", "zero3")


class Parser(argparse.ArgumentParser):
    """Raises instead of printing, so that a bad flag is reported in one line, by one rank."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.color = False  # Python 3.14 would colour the help, and commands spell escape codes out.

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else list(args)
        try:
            return super().parse_args(words, namespace)
        except UsageError as error:
            # Whatever argparse met first, such as a required flag that is missing, a typo may be the cause.
            if hint := next(self._hints(words, str(error)), None):
                raise UsageError(f"{error}. {hint}") from None
            raise

    def _hints(self, words: list[str], complaint: str) -> Iterator[str]:
        flags: list[str] = []
        parser: argparse.ArgumentParser | None = self
        while parser is not None:  # Down through the commands that were named.
            actions, parser = parser._actions, None
            for action in actions:
                flags += action.option_strings
                if isinstance(action.choices, dict):
                    parser = next((action.choices[word] for word in words if word in action.choices), None)
                name = "/".join(action.option_strings) or action.metavar or action.dest
                if wrong := re.match(f"argument {re.escape(str(name))}: invalid choice: '(.*?)'", complaint):
                    if action.dest == "command" and wrong[1] in ("train", *_ZERO_STAGES):
                        stage = wrong[1] if wrong[1] in _ZERO_STAGES else "ddp"
                        yield f"To train: python -m minitrain.{stage}"
                    yield from _nearest(wrong[1], map(str, action.choices or ()))
        for word in words:
            typed = word.partition("=")[0]
            if re.match("--?[a-zA-Z].", typed) and not any(flag.startswith(typed) for flag in flags):
                yield from _nearest(typed, flags)


def _nearest(typed: str, known: Iterable[str]) -> list[str]:
    bare = {name.lstrip("-"): name for name in known}  # Shared dashes would make any two flags look alike.
    word = re.sub("learning.?rate", "lr", typed.lstrip("-").lower())
    matches = difflib.get_close_matches(word, bare, n=1, cutoff=0.65)
    documented = [bare.get(match.replace("_", "-"), bare[match]) for match in matches]  # Not its alias.
    return [f"Did you mean {name} instead of {typed}?" for name in documented]
