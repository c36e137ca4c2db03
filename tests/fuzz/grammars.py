"""Seeded schemas and regexes that are deep, wide, cyclic or repetitive. `size` scales each of these."""

_ATOMS = ["a", "b", "[ab]", "[a-z]", ".", r"\d", r"\w", r"\p{L}", "[^a]", "삼", "ab", "(a|ab)", "(?i:k)"]
_LEAVES = [
    {"type": "integer"},
    {"type": "boolean"},
    {"type": "null"},
    {"const": "a"},
    {"type": "string", "maxLength": 3},
    {"type": "string", "format": "date"},
    {"type": "integer", "minimum": -7, "maximum": 1234},
    {},
]


def any_size(dice, most):
    """Each order of magnitude is as likely."""
    return round(most ** dice.random())


def regex(dice, size):
    """Returns its kind too."""
    kind = dice.choice(_REGEXES)
    return kind.__name__, kind(dice, size)


def schema(dice, size):
    kind = dice.choice(_SCHEMAS)
    return kind.__name__, kind(dice, size)


def _piece(dice):
    return dice.choice(_ATOMS) + dice.choice(["", "", "?", "*", "+", "{2}", "{0,3}"])


def deep_regex(dice, size):
    text, repeat = _piece(dice), dice.choice(["", "?", "*", "+", "{2}", "{1,2}"])
    for _ in range(min(size, 2000)):
        text = dice.choice(
            [f"({text}){repeat}", f"({text}|{_piece(dice)})", f"({_piece(dice)}{text}){repeat}"]
        )
    return text


def wide_regex(dice, size):
    ending = dice.choice(["", "*", "{3}"])
    return "(" + "|".join(f"{_piece(dice)}{number}{_piece(dice)}" for number in range(size)) + ")" + ending


def repetitive_regex(dice, size):
    return "".join(_piece(dice) for _ in range(dice.randint(1, 3))) * size


def counted_regex(dice, size):
    text = dice.choice(_ATOMS)
    for _ in range(dice.randint(1, 3)):
        most = any_size(dice, size + 1)
        text = f"({text}){{{dice.choice([0, most // 2, most])},{most}}}"
    # After this start, an automaton has to remember every place where the rest may have begun.
    return dice.choice(["", "[ab]*a", ".*"]) + text


def _around(dice, inner):
    return dice.choice(
        [
            {"type": "array", "items": inner, "minItems": dice.randint(0, 1), "maxItems": dice.randint(1, 2)},
            {"type": "object", "properties": {"a": inner}, "required": dice.choice([[], ["a"]])},
            {"type": "object", "additionalProperties": inner},
            {"anyOf": [inner, dice.choice(_LEAVES)]},
            {"allOf": [inner]},
        ]
    )


def _link(number):
    return {"$ref": f"#/$defs/d{number}"}


def deep_schema(dice, size):
    definitions = {f"d{at}": _around(dice, _link(at + 1)) for at in range(size)}
    return _link(0) | {"$defs": definitions | {f"d{size}": dice.choice(_LEAVES)}}


def doubling_schema(dice, size):
    """Each level names the next twice, so the whole is exponential when it is written out."""
    levels, word = min(size, 200), dice.choice(["allOf", "anyOf", "oneOf", "prefixItems"])
    definitions = {f"d{at}": {word: [_link(at + 1), _around(dice, _link(at + 1))]} for at in range(levels)}
    return _link(0) | {"$defs": definitions | {f"d{levels}": dice.choice(_LEAVES)}}


def cyclic_schema(dice, size):
    def definition():
        links = [_link(dice.randrange(size)) for _ in range(2)]
        return dice.choice(
            [
                links[0],
                {"anyOf": [*links, {"type": "null"}]},
                {"allOf": links},
                *[_around(dice, links[0])] * 3,
            ]
        )

    return _link(0) | {"$defs": {f"d{at}": definition() for at in range(size)}}


def wide_schema(dice, size):
    properties = {f"p{at}": dice.choice(_LEAVES) for at in range(size)}
    required = dice.sample(list(properties), dice.choice([0, 1, size]))
    return dice.choice(
        [
            {"type": "object", "properties": properties, "required": required},
            {"type": "object", "properties": properties, "additionalProperties": False},
            {"anyOf": [{"type": "object", "properties": {name: each}} for name, each in properties.items()]},
            {"allOf": [{"anyOf": [{"required": [name]}, {"required": [name + "x"]}]} for name in properties]},
            {"type": "object", "patternProperties": {f"^{name}$": each for name, each in properties.items()}},
            {"enum": list(properties)},
        ]
    )


def repetitive_schema(dice, size):
    most = any_size(dice, size**2 + 1)
    least = dice.choice([0, most])
    return dice.choice(
        [
            {"type": "array", "items": dice.choice(_LEAVES), "minItems": least, "maxItems": most},
            {"type": "string", "minLength": least, "maxLength": most},
            {"type": "string", "pattern": regex(dice, size)[1], "maxLength": most},
            {"type": "integer", "multipleOf": most, "minimum": least, "maximum": most**3},
            {"type": "object", "minProperties": least, "maxProperties": most},
        ]
    )


_REGEXES = [deep_regex, wide_regex, repetitive_regex, counted_regex]
_SCHEMAS = [deep_schema, doubling_schema, cyclic_schema, wide_schema, repetitive_schema]
