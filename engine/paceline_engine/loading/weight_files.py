"""Chooses and fetches the files that hold a checkpoint's weights."""

import glob
import json
import re
from pathlib import Path

from paceline_engine.errors import ModelError
from paceline_engine.loading.repository import Repository

_SAFETENSORS, _PICKLE, _INDEX = "model.safetensors", "pytorch_model.bin", ".index.json"
_SHARD = re.compile(r"-\d+-of-\d+(?=\.\w+$)")
# Adapters, Mistral's own layout, and what a trainer leaves behind.
_OTHER_CONTENTS = ("adapter_", "consolidated", "optimizer", "rng_state", "scheduler", "training_args")


def fetch_weights(repository: Repository, named: str | None, *, pickles: bool) -> list[Path]:
    """`named` is the file or index that the config asks for, if any. The order is by name."""
    suffixes = (".bin", ".safetensors") if pickles else (".safetensors",)
    if named and not named.removesuffix(_INDEX).endswith(suffixes):
        raise ModelError(
            f"{repository.name} names {named} as its weights, which is not a {' or '.join(suffixes)} file"
        )
    usual = [_PICKLE, _SAFETENSORS] if pickles else [_SAFETENSORS]
    for name in [named.removesuffix(_INDEX)] if named else usual:
        if (repository.folder / f"{name}{_INDEX}").is_file():
            return repository.fetch_files(_shards(repository, f"{name}{_INDEX}"))
        repository.fetch([glob.escape(name), "config.json"])  # a fetch that matches nothing logs a warning
        if named or (repository.folder / name).is_file():
            return repository.present([name])
    names = repository.file_names()
    for suffix in reversed(suffixes):
        if found := _only_set(repository, names, suffix):
            return repository.fetch_files(found)
    refuse_adapter(repository)
    hint = "" if pickles else "; pickle weights can run code, so they load only with --load-format pt"
    raise repository.lacking(" or ".join(usual), hint)


def refuse_adapter(repository: Repository) -> None:
    """For a repository that turned out not to be a whole model."""
    if (repository.folder / "adapter_config.json").is_file():
        raise ModelError(
            f"{repository.name} is a LoRA or other PEFT adapter, not a whole model. Merge it into the base "
            "model that its adapter_config.json names, with peft's merge_and_unload(), and serve the result"
        )


def _only_set(repository: Repository, names: list[str], suffix: str) -> list[str]:
    """The weights under another name than transformers', as AutoGPTQ writes them: a file, or its shards."""
    names = [name for name in names if not name.startswith(_OTHER_CONTENTS)]
    indexes = [name for name in names if name.endswith(f"{suffix}{_INDEX}")]
    files = [name for name in names if name.endswith(suffix)]
    sets = indexes or sorted({_SHARD.sub("", name) for name in files})
    if len(sets) > 1:
        raise ModelError(
            f"{repository.name} has several sets of weights: {', '.join(sets)}. "
            f"Choose one with --hf-overrides '{json.dumps({'transformers_weights': sets[0]})}'"
        )
    return _shards(repository, indexes[0]) if indexes else files


def _shards(repository: Repository, index: str) -> list[str]:
    try:
        return sorted(set(json.loads((repository.folder / index).read_bytes())["weight_map"].values()))
    except (KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{index} of {repository.name} has no weight_map from tensors to files") from error
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the file {index} of {repository.name}: {error}") from error
