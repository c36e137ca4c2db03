"""API keys, and the file that lists them. Error messages never quote text that could be a key."""

import hashlib
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from paceline_gateway.access.key_lookalikes import mistaken_for_key
from paceline_services.errors import SetupError
from paceline_services.files import decode_text

# Strict enough that a line of CSV, JSON or a .env file cannot pass for a key.
_SECRET = re.compile(r"""(?:(?![,;"'=\[\]{}])[!-~])+=*""")
_SECRET_RULE = "printable ASCII without spaces, commas, semicolons, quotes or brackets, and = only at its end"
_TEAM = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_FORM = "KEY [team=NAME] [models=NAME,NAME] [concurrency=N]"


@dataclass(frozen=True, eq=False)
class Key:
    secret: str = field(repr=False)
    team: str = ""
    models: frozenset[str] | None = None  # None for all
    concurrency: int | None = None

    @property
    def tenant(self) -> str:
        """The unit of fair sharing: the key's team, or else a hash of the key. Equal on every gateway."""
        if self.team or not self.secret:
            return self.team
        return "key:" + hashlib.sha256(self.secret.encode()).hexdigest()[:8]

    def allows(self, model: str) -> bool:
        return self.models is None or model in self.models


def secret(text: str) -> str:
    if not _SECRET.fullmatch(text := text.strip()):
        raise ValueError(f"a key must be {_SECRET_RULE}")
    return text


def read_keys(secrets: Iterable[str], path: str | None) -> list[Key]:
    """A key that is both in the file and among `secrets` keeps the file's limits."""
    listed = {key.secret: key for key in (read_key_file(path) if path is not None else ())}
    return list(({text: Key(text) for text in secrets} | listed).values())


def read_key_file(path: str) -> list[Key]:
    """Raises SetupError, also for a file without keys: that must not leave a gateway open."""
    try:
        text = decode_text(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise SetupError(f"cannot read --api-key-file {path}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"--api-key-file {path} is not Unicode text; save it as UTF-8") from None
    keys: list[Key] = []
    lines: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            keys.append(key := _read_line(*line.split(maxsplit=1)))
        except ValueError as error:
            raise SetupError(f"{path}, line {number}: {error}. A line is: {_FORM}") from None
        if (first := lines.setdefault(key.secret, number)) != number:
            raise SetupError(f"{path}, line {number}: this key is already on line {first}")
    if not keys:
        raise SetupError(f"--api-key-file {path} holds no key. A line is: {_FORM}")
    return keys


def _read_line(first: str, rest: str = "") -> Key:
    text, settings = secret(first), {}
    if kind := mistaken_for_key(text):
        raise ValueError(f"this looks like {kind}, not a key; remove it, or start the line with #")
    for word in shlex.split(" ".join(rest.split()), comments=True):
        name, equals, value = word.partition("=")
        if not equals or name.lower() not in ("team", "models", "concurrency"):
            raise ValueError("only team=, models= and concurrency= may follow a key, with no space in them")
        if (name := name.lower()) in settings:
            raise ValueError(f"{name} is given twice")
        settings[name] = value
    team, models, limit = map(settings.get, ("team", "models", "concurrency"))
    if team is not None and not _TEAM.fullmatch(team):
        raise ValueError('team must be 1 to 64 letters, digits and characters of "_-."')
    names = None if models is None else frozenset(name.strip() for name in models.split(","))
    if names and "" in names:
        raise ValueError("models has an empty name; leave it out to allow every model")
    if limit is not None and not re.fullmatch("0*[1-9][0-9]{0,8}", limit):
        raise ValueError("concurrency must be a whole number of at least 1")
    return Key(text, team or "", names, None if limit is None else int(limit))
