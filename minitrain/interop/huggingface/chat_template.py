"""A chat template turns a list of messages into the one text that a model was trained to read.

It is a Jinja program that comes with the model, so someone else's code: it runs in Jinja's sandbox. It gets
transformers' settings and helpers, but not the clock: the same messages must give the same tokens on any day.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from minitrain.errors import UsageError, printable


def render(template: str, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
    try:
        return _compiled(template).render(messages=messages, tools=None, documents=None, **variables)
    except Exception as error:  # A template can raise whatever Python can.
        raise UsageError(f"the model's chat template fails: {printable(str(error))}") from error


@cache
def _compiled(template: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    return sandbox.from_string(template, {"raise_exception": _raise})


class _GenerationTag(Extension):
    """`{% generation %}…{% endgeneration %}` marks an answer, and adds nothing to the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
