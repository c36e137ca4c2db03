"""Reads chat templates: those that the tokenizer does not hold, and the strings in a template."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from paceline_engine.errors import ModelError
from paceline_verifier.inputs.files import read_json, read_text


def read_chat_template(given: str) -> str:
    """`given` is --chat-template: a template, or the path of one."""
    inline = "{{" in given or "{%" in given
    template = given if inline else read_text(Path(given).expanduser())
    try:
        _parse(template)
    except jinja2.TemplateSyntaxError as error:
        raise ModelError(f"--chat-template, line {error.lineno}: {error.message}") from error
    if "{{" not in template:
        raise ModelError(f"--chat-template {given} is not a Jinja template: it prints nothing with {{{{ }}}}")
    return template


def read_processor_template(folder: Path) -> str | None:
    """Some multimodal models have their template only in the file of their processor."""
    path = folder / "chat_template.json"
    if not path.is_file():
        return None
    template = read_json(path).get("chat_template")
    if not isinstance(template, str):
        raise ModelError(f"{path} must hold a template under the key chat_template")
    return template


@dataclass(frozen=True)
class Literals:
    """The strings in a model's templates."""

    all: frozenset[str]  # text, quoted strings and the names of attributes
    searched: frozenset[str]  # those that are compared, or passed to a method or filter such as `split`

    @classmethod
    def of(cls, templates: Iterable[str]) -> "Literals":
        everything: set[str] = set()
        searched: set[str] = set()
        for template in templates:
            # A model whose own template is broken still serves prompts. Its chats get the error.
            with suppress(jinja2.TemplateSyntaxError):
                tree = _parse(template)
                everything |= _quoted(tree.find_all(nodes.Const))
                everything |= {node.data for node in tree.find_all(nodes.TemplateData)}
                everything |= {node.attr for node in tree.find_all(nodes.Getattr)}
                for use in tree.find_all((nodes.Compare, nodes.Operand, nodes.Call, nodes.Filter)):
                    searched |= _quoted(use.iter_child_nodes())
        return cls(frozenset(everything), frozenset(searched))


def _quoted(expressions: Iterable[nodes.Node]) -> set[str]:
    """The string constants among these expressions, including those inside lists and tuples."""
    found = set()
    for node in expressions:
        if isinstance(node, nodes.List | nodes.Tuple):
            found |= _quoted(node.items)
        elif isinstance(node, nodes.Const) and isinstance(node.value, str):
            found.add(node.value)
    return found


def _parse(template: str) -> nodes.Template:
    return jinja2.Environment(extensions=[loopcontrols, _GenerationTag]).parse(template)


class _GenerationTag(Extension):
    """Lets the syntax check pass the block with which transformers marks an assistant's text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
