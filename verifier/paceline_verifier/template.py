"""Reads and checks --chat-template, so that a bad one fails at start-up."""

from pathlib import Path

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser

from paceline_engine.errors import ModelError
from paceline_verifier.files import read_text


def read_chat_template(given: str) -> str:
    """`given` is --chat-template: a template, or the path of one."""
    inline = "{{" in given or "{%" in given
    template = given if inline else read_text(Path(given).expanduser())
    try:
        jinja2.Environment(extensions=[loopcontrols, _GenerationTag]).parse(template)
    except jinja2.TemplateSyntaxError as error:
        raise ModelError(f"--chat-template, line {error.lineno}: {error.message}") from error
    if "{{" not in template:
        raise ModelError(f"--chat-template {given} is not a Jinja template: it prints nothing with {{{{ }}}}")
    return template


class _GenerationTag(Extension):
    """Lets the syntax check pass the block with which transformers marks an assistant's text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
