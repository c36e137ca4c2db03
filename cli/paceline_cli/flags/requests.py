"""The flags that `generate` and `chat` share, and the client's options that they become."""

from collections.abc import Mapping
from typing import Any, cast

from paceline import Options
from paceline_cli.flags.options import F, json_object, option


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise ValueError(f"{text!r} is not a token id and a number, such as 504=-2.5") from None


_FLAGS = (
    option("--system", metavar="TEXT", help="A system message, to come first."),
    option("--max-tokens", type=int, help="The most tokens to generate; else until the model stops."),
    option("--min-tokens", type=int, help="Do not stop before this many tokens."),
    option("--temperature", type=float, help="0 is greedy. Unset options are the model's defaults."),
    option("--top-p", type=float, help="Keep the likeliest tokens whose probabilities sum to this."),
    option("--top-k", type=int, help="Keep this many of the likeliest tokens."),
    option("--min-p", type=float, help="Drop tokens below this part of the likeliest one's probability."),
    option("--repetition-penalty", type=float, help="Above 1, discourages tokens of the prompt or answer."),
    option("--presence-penalty", type=float, help="Taken from the logit of each token in the answer."),
    option("--frequency-penalty", type=float, help="The same, for each time that it is there."),
    option("--logit-bias", type=_bias, multiple=True, metavar="ID=BIAS", help="Add to a logit. Repeatable."),
    option("--seed", type=int, help="Makes sampling repeatable."),
    option("--stop", multiple=True, help="End before this string. Repeatable."),
    option("--stop-token-id", "stop_token_ids", type=int, multiple=True, help="End at this. Repeatable."),
    option("--ignore-eos", is_flag=True, help="Go on past the model's end-of-text token."),
    option("--json-object", is_flag=True, help="Answer with a JSON object."),
    option("--json-schema", type=json_object, metavar="JSON|FILE", help="Answer with JSON that fits this."),
    option("--regex", help="Answer with text that this matches."),
    option("--choice", multiple=True, help="Answer with one of these texts. Repeatable."),
    option("--chat-template-kwargs", type=json_object, metavar="JSON|FILE", help="The template's variables."),
    option(
        "--speculation/--no-speculation", default=True, help="Use drafts. The text is the same either way."
    ),
    option("--max-depth", type=int, help="The most draft tokens in a row."),
    option("--source", "sources", multiple=True, help="Draft only from this source. Repeatable."),
    option(
        "--color/--no-color", default=None, help="Colour tokens by their source; else only on a terminal."
    ),
)


def request_flags(command: F) -> F:
    """Adds `system` and `color`, which the command handles itself, and the flags for `request_options`."""
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def request_options(flags: Mapping[str, Any], *, spans: bool) -> Options:
    options = {name: None if value is False or value == () else value for name, value in flags.items()}
    options["logit_bias"] = dict(flags["logit_bias"])
    options["speculation"] = {
        "enabled": flags["speculation"],
        "max_depth": options.pop("max_depth"),
        "drafts": options.pop("sources"),
        "return_spans": spans or None,
    }
    return cast(Options, options)
