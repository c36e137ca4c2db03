"""How GGUF models and their parts are named. Imports nothing heavy, so the command line can use it."""

import re
from contextlib import suppress
from pathlib import Path

MAGIC = b"GGUF"
SUFFIX = ".gguf"

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANT = re.compile(r"(?P<repository>[^:]+):(?P<quant>[\w.-]+)(?P<revision>@.+)?")


def is_gguf(name: str) -> bool:
    """Whether a model's name is that of a GGUF file, or has the form id:QUANT. It need not exist."""
    path = Path(name).expanduser()
    with suppress(OSError):
        if path.is_dir():
            return False
        if path.is_file():  # Ollama's files have no suffix
            with path.open("rb") as file:
                if file.read(len(MAGIC)) == MAGIC:
                    return True
    return name.lower().endswith(SUFFIX) or split_quant(name) is not None


def split_quant(name: str) -> tuple[str, str] | None:
    """The repository, with any @revision, and the QUANT. The revision may come before or after it."""
    match = _QUANT.fullmatch(name)
    return (match["repository"] + (match["revision"] or ""), match["quant"]) if match else None


def parts_of(file_name: str) -> list[str]:
    """All the files of a split model, from the name of any one. For a whole model, only its own name."""
    match = _PART.search(file_name)
    if not match or not (count := int(match[1])):
        return [file_name]
    return [_PART.sub(f"-{number:05}-of-{count:05}", file_name) for number in range(1, count + 1)]


def stem_of(file_name: str) -> str:
    """Without its folder, its part number and its suffix."""
    return Path(_PART.sub("", file_name)).stem
