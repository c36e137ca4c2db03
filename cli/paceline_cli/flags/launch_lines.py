"""Reads a command line that may be meant for vLLM or llama.cpp, and reports all its faults at once."""

import difflib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import click

from paceline_cli.flags.config_file import read_config
from paceline_cli.flags.foreign import llama_cpp, vllm
from paceline_cli.flags.foreign.rules import Ignored, Refused, Rule, Translated
from paceline_cli.flags.options import VARIABLE_PREFIX, json_object
from paceline_services.telemetry.logs import printable

_FOREIGN = vllm.FLAGS | llama_cpp.FLAGS
# As in vLLM, these take several words. Each after the first goes to the flag named here.
_SEVERAL = {"--served-model-name": "--served-model-alias", "--api-key": "--api-key"}
# These hold JSON objects, whose members can also be given one by one, as in --hf-overrides.a.b=1.
_OBJECTS = (
    "--speculative-config",
    "--hf-overrides",
    "--default-chat-template-kwargs",
    "--override-generation-config",
)
_IS_FLAG = re.compile(r"--?[A-Za-z]")


@dataclass
class _Flag:
    name: str
    value: str | None = None
    path: list[str] = field(default_factory=list)  # the keys after its dots
    loose: list[str] = field(default_factory=list)  # the words after its value


class LaunchCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        line = _Line(self.get_params(ctx), args)
        try:
            if line.faults and not {"-h", "--help"} & set(args):
                raise click.UsageError("")
            rest = super().parse_args(ctx, line.words())
        except click.UsageError as error:
            faults = [*line.faults, *line.bad_values(ctx)] or [error.format_message()]
            listed = f"the command line has {len(faults)} faults:" + "".join(f"\n- {each}" for each in faults)
            raise click.UsageError(printable(listed if len(faults) > 1 else faults[0]), ctx) from None
        if config := ctx.params.get("speculative_config"):
            line.ignored += [f"{key} in --speculative-config" for key in config.ignored_keys]
        if line.ignored:
            names = ", ".join(dict.fromkeys(line.ignored))
            click.echo(printable(f"Warning: ignoring flags that mean nothing to Paceline: {names}"), err=True)
        return rest


class _Line:
    """Sorts a line's words into our own flags, arguments, ignored flags and faults."""

    def __init__(self, parameters: list[click.Parameter], words: list[str]) -> None:
        options = [each for each in parameters if isinstance(each, click.Option)]
        self._options = {name: each for each in options for name in (*each.opts, *each.secondary_opts)}
        self._own: list[_Flag] = []
        self._members: dict[str, dict[str, Any]] = {}
        self.ignored: list[str] = []
        self.faults: list[str] = []
        end = words.index("--") if "--" in words else len(words)
        self._arguments, flags = self._split(words[:end])
        self._arguments += words[end + 1 :]
        self._arguments += self._arguments_among(flags)
        from_config = list(self._from_config(flags))
        if len(options) < len(parameters) and not (self._arguments or any(map(self._names_model, flags))):
            self._find_model([each for each in flags if each.loose], any(map(self._names_model, from_config)))
        for flag in [*from_config, *flags]:
            self._sort(flag)

    def _arguments_among(self, flags: list[_Flag]) -> Iterator[str]:
        for flag in (each for each in flags if each.name not in _SEVERAL):
            # Further numbers belong to a foreign flag, as in --cudagraph-capture-sizes 1 2 4.
            yield from (word for word in flag.loose if flag.name in self._options or not word.isdecimal())
            flag.loose = []

    def _find_model(self, lists: list[_Flag], configured: bool) -> None:
        """The model may follow a list of names or keys. A wrong guess could make it a key."""
        if len(lists) == 1 and not configured:
            self._arguments.append(lists[0].loose.pop())
            if os.environ.get(variable := f"{VARIABLE_PREFIX}MODEL"):
                click.echo(
                    f"Warning: the last word after {lists[0].name} is taken as MODEL, in place of "
                    f"{variable}. If it is not the model, name that with --model.",
                    err=True,
                )
        elif len(lists) > 1 or (lists and lists[0].name == "--api-key"):
            self.faults.append(
                f"the words after {lists[0].name} may hold MODEL: put MODEL first, or use --model"
            )

    def words(self) -> list[str]:
        words = [word for flag in self._kept() for word in (flag.name, flag.value) if word is not None]
        return [*words, "--", *self._arguments]

    def bad_values(self, context: click.Context) -> Iterator[str]:
        for flag in self._kept():
            if flag.value is not None and not (option := self._options[flag.name]).is_flag:
                try:
                    option.type.convert(flag.value, option, context)
                except click.BadParameter as error:
                    yield error.format_message()

    def _kept(self) -> list[_Flag]:
        return [*self._own, *map(self._whole_object, self._members)]

    def _split(self, words: list[str]) -> tuple[list[str], list[_Flag]]:
        """The words before the first flag, and the flags."""
        first: list[str] = []
        flags: list[_Flag] = []
        while words:
            word, *words = words
            if not _IS_FLAG.match(word):
                (flags[-1].loose if flags else first).append(word)
                continue
            flags.append(flag := self._flag(word))
            own, rule = self._options.get(flag.name), _rule_for(flag.name)
            # llama.cpp's -fa once took no value, so a foreign flag takes none that looks like a flag.
            foreign_value = (not rule or rule[1]) and words and not _IS_FLAG.match(words[0])
            if flag.value is None and words and (not own.is_flag if own else foreign_value):
                flag.value, *words = words
        return first, flags

    def _flag(self, word: str) -> _Flag:
        spelled, equals, value = word.partition("=")
        name, *path = spelled.split(".")
        name = name.replace("_", "-")
        if name not in self._options and not _rule_for(name) and word[:2] in self._options:
            return _Flag(word[:2], word[2:])  # as in -qint4
        return _Flag(name, value if equals else None, path)

    def _from_config(self, given: list[_Flag]) -> Iterator[_Flag]:
        """The file's flags, but for those that the command line overrides."""
        paths = [each.value for each in given if each.name == "--config"]
        if not (path := paths[-1] if paths else os.environ.get(f"{VARIABLE_PREFIX}CONFIG")):
            return
        try:
            settings = read_config(path)
        except ValueError as error:
            self.faults.append(f"--config {path} cannot be read: {error}")
            return
        overridden = {self._options.get(each.name) or each.name for each in given if not each.path}
        has_model = bool(self._arguments or any(map(self._names_model, given)))
        for key, values in settings.items():
            flag = self._flag(key)
            own, rule = self._options.get(flag.name), _rule_for(flag.name)
            if flag.name.startswith("--api-key") and not values:  # dropping it would let anyone call
                self.faults.append(f"{key[2:]} in --config has no value")
            if (own or flag.name) in overridden or (has_model and flag.name == "--model") or not values:
                continue
            if own.is_flag if own else rule and not rule[1]:
                yield from self._switch(flag.name, values[-1])
            elif flag.name == "--allowed-origins" and len(values) > 1:
                yield _Flag(flag.name, json.dumps(values))
            else:
                names = [flag.name, *[_SEVERAL.get(flag.name, flag.name)] * (len(values) - 1)]
                yield from (_Flag(name, value, flag.path) for name, value in zip(names, values, strict=True))

    def _switch(self, name: str, value: str) -> Iterator[_Flag]:
        opposite = f"--{name.removeprefix('--no-')}" if name.startswith("--no-") else f"--no-{name[2:]}"
        if (on := click.types.BoolParamType.str_to_bool(value)) is None:
            self.faults.append(f"{name[2:]} in --config must be true or false")
        elif on or opposite in self._options:
            yield _Flag(name if on else opposite)

    def _names_model(self, flag: _Flag) -> bool:
        return flag.name in ("--model", "-m", "-hf", "-hfr", "--hf-repo")

    def _sort(self, flag: _Flag) -> None:
        if flag.name in self._options:
            return self._keep(flag)
        rule, takes_value = _rule_for(flag.name) or (None, False)
        if rule is None:
            close = difflib.get_close_matches(flag.name, self._options, n=1, cutoff=0.85)
            self.faults.append(
                f"No such option: {flag.name}" + "".join(f". Did you mean {x}?" for x in close)
            )
        elif isinstance(rule, Refused) and flag.value not in rule.harmless:
            self.faults.append(f"{flag.name} is not supported: {rule.advice}")
        elif isinstance(rule, Translated) and takes_value and flag.value is None:
            self.faults.append(f"{flag.name} needs a value")
        elif not (isinstance(rule, Translated) and self._translate(flag, rule)):
            self.ignored.append(flag.name)

    def _translate(self, flag: _Flag, rule: Translated) -> bool:
        """False if the flag is ignored with this value."""
        try:
            words = rule.to(flag.value or "")
        except ValueError as error:
            self.faults.append(f"{flag.name} {flag.value} is not supported: {error}")
            return True
        for own in map(self._flag, words or ()):
            if own.name in self._options:
                self._keep(_Flag(own.name, own.value, own.path + flag.path))
            else:
                self.faults.append(
                    f"{flag.name} stands for {own.name}, which this command lacks; use `paceline up`"
                )
        return words is not None

    def _keep(self, flag: _Flag) -> None:
        values = vllm.VALUES.get(self._options[flag.name].opts[0], {})
        if flag.value is None and not self._options[flag.name].is_flag:
            self.faults.append(f"Option '{flag.name}' requires an argument.")
        elif flag.value is not None and self._options[flag.name].is_flag:
            self.faults.append(f"Option '{flag.name}' does not take a value.")
        elif flag.path and flag.name not in _OBJECTS:
            self.faults.append(f"No such option: {'.'.join([flag.name, *flag.path])}")
        elif (
            flag.name == "--draft" and (flag.value or "").isdecimal() and not Path(flag.value or "").exists()
        ):
            self.faults.append("--draft names a model; for a draft's length, use --num-speculative-tokens")
        elif flag.path:
            self._set_member(flag)
        elif flag.value in values and values[flag.value] is None:
            self.ignored.append(f"{flag.name} {flag.value}")
        else:
            self._own.append(_Flag(flag.name, values.get(flag.value or "", flag.value)))
            self._own += [_Flag(_SEVERAL[flag.name], word) for word in flag.loose]

    def _set_member(self, flag: _Flag) -> None:
        holder, value = self._members.setdefault(flag.name, {}), flag.value or ""
        *outer, last = (key.replace("-", "_") for key in flag.path)
        for key in outer:
            holder[key] = holder[key] if isinstance(holder.get(key), dict) else {}
            holder = holder[key]
        holder[last] = value
        with suppress(ValueError):
            holder[last] = json.loads({"True": "true", "False": "false"}.get(value, value))

    def _whole_object(self, name: str) -> _Flag:
        """The members that were given one by one, added to any object that was given whole."""
        whole = next((each.value or "" for each in reversed(self._own) if each.name == name), "{}")
        try:
            return _Flag(name, json.dumps(_merged(json_object(whole), self._members[name])))
        except ValueError:
            return _Flag(name, whole)  # click then reports it


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def _rule_for(name: str) -> tuple[Rule, bool] | None:
    """Also whether the flag takes a value. To turn off what is ignored or refused changes nothing."""
    found = _FOREIGN.get(name) or next(
        (rule for key, rule in _FOREIGN.items() if fnmatchcase(name, key)), None
    )
    if name.startswith("--no-") and name not in _FOREIGN and _rule_for(f"--{name[5:]}"):
        return Ignored(), False
    return found
