"""Finds the files of a GGUF model, and downloads them if they are on the Hub."""

import logging
import re
from pathlib import Path

from paceline_engine.errors import ModelError
from paceline_engine.loading.gguf.naming import SUFFIX, parts_of, split_quant, stem_of
from paceline_engine.loading.repository import Repository

log = logging.getLogger(__name__)

# Files that are published beside a model: vision towers, calibration data and draft heads.
_COMPANION = re.compile(r"mmproj|imatrix$|^(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
_QUANT = re.compile(r"(?<![^-._])(UD-)?(B?F(16|32)|[IT]?Q\d\w*|(MX|NV)FP4\w*)$", re.IGNORECASE)


def locate(name: str, cache: str | None, revision: str | None = None) -> list[Path]:
    """`name` is a file, any part of a split model, or a Hub id or folder with :QUANT. Parts come in order."""
    path = Path(name).expanduser()
    if not path.is_file() and (tagged := split_quant(name)):
        repository = Repository(tagged[0], [], cache, revision)
        return repository.fetch_files(parts_of(_choose(repository, tagged[1])))
    if not path.is_file():
        on_hub = name.count("/") > 1 and not name.startswith((".", "/", "~"))
        hint = f"; for a file on the Hub, write {':'.join(name.rsplit('/', 1))}" if on_hub else ""
        raise ModelError(f"there is no file {name}{hint}")
    parts = [path.with_name(each) for each in parts_of(path.name)]
    if missing := [each.name for each in parts if not each.is_file()]:
        raise ModelError(f"{name} is one of {len(parts)} parts, and its folder lacks {', '.join(missing)}")
    return parts


def refuse_without_quant(repository: Repository) -> None:
    """For a repository that turned out to have no transformers checkpoint."""
    if models := _models(repository):
        raise ModelError(
            f"{repository.name} holds GGUF files. Choose one as {repository.name}:QUANT, where QUANT is "
            f"one of {_choices(models)}"
        )


def _choose(repository: Repository, quant: str) -> str:
    """QUANT is a file's name, or the end of one. Q4_K_M means UD-Q4_K_M only if there is no plain one."""
    models, wanted = _models(repository), quant.lower()
    if wanted == "latest":  # llama.cpp's name for a repository's default
        if len(models) != 1:
            return _choose(repository, "Q4_K_M")
        if repository.download_failure:
            log.warning("taking %s, the only file of %s in the cache", models[0], repository.name)
        return models[0]
    word = re.compile(rf"(?<![^-._]){re.escape(wanted)}(?![^-.])")
    found = (
        [each for each in models if wanted in (part.lower() for part in parts_of(Path(each).name))]
        or [each for each in models if _quant_of(each).lower() == wanted]
        or [each for each in models if word.search(stem_of(each).lower())]
    )
    # Some repositories have a model both whole and split.
    if len({stem_of(each) for each in found}) == 1:
        return min(found, key=lambda each: len(parts_of(each)))
    if found:
        raise ModelError(
            f"{repository.name} has several files for {quant}. Write one of these after the colon: "
            + ", ".join(Path(each).name for each in found)
        )
    others = f"; it has {_choices(models)}" if models and not repository.download_failure else ""
    raise repository.lacking(f"GGUF file for {quant}", others)


def _models(repository: Repository) -> list[str]:
    """The first part of each."""
    names = (name for name in repository.file_names(subfolders=True) if name.lower().endswith(SUFFIX))
    return sorted({parts_of(name)[0] for name in names if not _COMPANION.search(stem_of(name))})


def _quant_of(file_name: str) -> str:
    match = _QUANT.search(stem_of(file_name))
    return match[0] if match else Path(file_name).name


def _choices(models: list[str]) -> str:
    return ", ".join(sorted(set(map(_quant_of, models))))
