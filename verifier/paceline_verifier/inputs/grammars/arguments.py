"""The grammar of one tool's arguments, in each way that dialects write them."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from llguidance import regex_to_lark

from paceline_verifier.dialects.calls import Arguments
from paceline_verifier.dialects.literals import KeywordArguments, QuotedArguments, spelled_key
from paceline_verifier.dialects.schemas import Schema, SchemaError, alternatives, listed_values, type_of
from paceline_verifier.dialects.tagged import TaggedArguments
from paceline_verifier.inputs.grammars.formats import FORMATS
from paceline_verifier.inputs.grammars.lark import ANY_TEXT, Lark, quoted

# llguidance enforces a schema only on JSON. Where the syntax is another, these keywords are not enforced.
_UNENFORCED = {
    *("allOf", "not", "if", "contains", "prefixItems", "uniqueItems", "unevaluatedItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}
_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_FREE_KEY = "/[A-Za-z0-9_][A-Za-z0-9_.-]*/"

Member = Callable[[str, object], str]  # from a key's expression and a value's schema to the member's


class ArgumentRules:
    """Its methods raise SchemaError. Unless it is `strict`, it skips the keywords that it cannot enforce."""

    def __init__(self, lark: Lark, schema: Schema, *, strict: bool) -> None:
        self._lark, self._root, self._strict = lark, schema | {"type": "object"}, strict
        self._quoted_rules: dict[int, str] = {}  # by the id of a schema, which may refer to itself

    def json(self) -> str:
        return self._lark.json(self._root, lenient=not self._strict)

    def written_as(self, arguments: Arguments) -> str:
        marker = self._lark.marker
        try:
            if isinstance(arguments, TaggedArguments):
                members = self._objects(lambda key, value: self._tagged(arguments, key, value), "")
                return f"{members} {marker(arguments.end)}"
            if isinstance(arguments, KeywordArguments):
                return f'"(" {self._objects(self._keyword, ", ")} ")"'
            if isinstance(arguments, QuotedArguments):
                return self._quoted(arguments, self._root)
        except RecursionError:
            raise SchemaError("it has too many levels") from None
        return self.json()

    def _objects(self, member: Member, separator: str) -> str:
        wholes = alternatives(self._root, self._root)
        return self._lark.rule(*(self._members(each, member, separator) for each in wholes))

    def _members(self, schema: Schema, member: Member, separator: str, *, by_name: bool = False) -> str:
        """The declared properties in order, or if there are none, any that the schema allows."""
        self._check(schema)
        lark, comma = self._lark, quoted(separator) if separator else ""
        required, others = _get(schema, "required", list, []), schema.get("additionalProperties", True)
        properties = _get(schema, "properties", dict, {})
        properties = properties | {str(key): others for key in required if str(key) not in properties}
        if not properties:
            closed = schema.get("additionalProperties", "properties" not in schema) is False
            free = "" if closed else lark.rule(member(_FREE_KEY, others))
            return f"({free} ({comma} {free})*)?" if free else '""'
        # From the last key back: what may come as the first member, and what may come after another.
        first = rest = '""'
        for key in reversed(sorted(properties) if by_name else properties):
            if key not in required and not alternatives(properties[key], self._root):
                continue
            spelled = spelled_key(key) if separator else key  # tags need no separator, and no quotes
            one, optional = lark.rule(member(quoted(spelled), properties[key])), key not in required
            first = lark.rule(f"{one} {rest}", *[first] * optional)
            rest = lark.rule(f"({comma} {one}){'?' * optional} {rest}")
        return first

    def _tagged(self, tags: TaggedArguments, key: str, schema: object) -> str:
        lark, values = self._lark, []
        for each in self._typed(schema):
            if each["type"] == "string":
                values.append(
                    f"{lark.marker(tags.after_key)} {lark.until(tags.after_value, self._text(each))}"
                )
            else:
                value = self._json(each, python=not tags.after_json_key)
                values.append(f"{lark.marker(tags.before_json)} {value} {lark.marker(tags.after_value)}")
        return f"{lark.marker(tags.before_key)} {key} {lark.rule(*values)} {lark.marker(tags.between)}"

    def _keyword(self, key: str, schema: object) -> str:
        values = (self._json(each, python=True) for each in alternatives(schema, self._root))
        return f'{key} "=" {self._lark.rule(*values)}'

    def _quoted(self, syntax: QuotedArguments, schema: object) -> str:
        if id(schema) not in self._quoted_rules:
            name = self._quoted_rules[id(schema)] = self._lark.new_name()
            values = [self._quoted_value(syntax, each) for each in self._typed(schema)]
            self._lark.define(name, self._lark.rule(*values))
        return self._quoted_rules[id(schema)]

    def _quoted_value(self, syntax: QuotedArguments, schema: Schema) -> str:
        lark = self._lark
        if "const" in schema:
            return lark.marker(syntax.written(schema["const"]))
        if schema["type"] == "string":
            return f"{lark.marker(syntax.quote)} {lark.until(syntax.quote, self._text(schema))}"
        if schema["type"] == "object":
            member = partial(self._quoted_member, syntax)
            return f'"{{" {self._members(schema, member, ",", by_name=True)} "}}"'
        if schema["type"] != "array":
            return self._json(schema, python=False)
        self._check(schema)
        least, most = _get(schema, "minItems", int, 0), _get(schema, "maxItems", int, None)
        if most == 0:
            return '"[" "]"'
        item = self._quoted(syntax, schema.get("items", True))
        more = f"{{{max(0, least - 1)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f'{item} ("," {item}){more}'
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _quoted_member(self, syntax: QuotedArguments, key: str, schema: object) -> str:
        return f'{key} ":" {self._quoted(syntax, schema)}'

    def _typed(self, schema: object) -> Iterator[Schema]:
        """Alternatives that each have one type. Listed values come one by one, as constants."""
        for each in alternatives(schema, self._root):
            if (values := listed_values(each)) is not None:
                yield from ({"const": value, "type": type_of(value)} for value in values)
            else:
                yield from [each] if "type" in each else ({"type": kind} | each for kind in _ALL_TYPES)

    def _json(self, schema: Schema, *, python: bool) -> str:
        """With `python`, it also allows True, False and None, which such templates write."""
        if '"$ref"' in (text := json.dumps(schema)):
            text = json.dumps(schema | {"$defs": {"root": self._root}})
            schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        rule = self._lark.json(schema, lenient=not self._strict)
        words = _PYTHON_WORDS.get(str(schema.get("type")), ()) if python else ()
        return f"({' | '.join([rule, *map(quoted, words)])})" if words and not listed_values(schema) else rule

    def _text(self, schema: Schema) -> str:
        """A regular expression for a string that is written without quotes or escapes."""
        if "const" in schema:
            return quoted(schema["const"])
        self._check(schema)
        parts = [ANY_TEXT]
        if schema.keys() & {"minLength", "maxLength"}:
            least, most = _get(schema, "minLength", int, 0), _get(schema, "maxLength", int, "")
            parts.append(f"/(?s:.{{{least},{most}}})/")
        if pattern := _get(schema, "pattern", str, ""):
            body, anchored = re.subn(r"(?<!\\)\$$", "", pattern.removeprefix("^"))
            before, after = "" if pattern.startswith("^") else ANY_TEXT, "" if anchored else ANY_TEXT
            parts.append(f"({before} /({regex_to_lark(body, 'dw')})/ {after})")
        if (name := _get(schema, "format", str, "")) in FORMATS:
            parts.append(f"/{FORMATS[name]}/")
        elif name and self._strict:
            raise SchemaError(f"this model's tool format cannot hold a string to the format {name[:40]!r}")
        return " & ".join(parts)

    def _check(self, schema: Schema) -> None:
        if self._strict and (found := [key for key in _UNENFORCED & schema.keys() if schema[key]]):
            raise SchemaError(f"this model's tool format cannot enforce {min(found)}")


def _get(schema: Schema, key: str, kind: type, default: Any) -> Any:
    if key in schema and not isinstance(schema[key], kind):
        raise SchemaError(f"{key} has a value of the wrong type")
    return schema.get(key, default)
