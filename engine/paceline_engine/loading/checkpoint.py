"""Finds a model's files, in a folder or on the Hugging Face Hub. Weights are fetched only when asked for."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from paceline_engine.errors import BackendFailed, ModelError
from paceline_engine.settings import EngineSettings
from paceline_engine.vocabulary import Vocabulary

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt"]
# transformers cannot parse these after a byte-order mark, or would copy the mark into every prompt.
_PARSED_FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
]


class Checkpoint:
    """`name` is a folder, a Hub id, or id@revision."""

    def __init__(self, name: str, settings: EngineSettings) -> None:
        self.name = name
        self._settings = settings
        self._local = Path(name).expanduser().is_dir()
        self._repository, _, self._revision = name.partition("@")
        code = ["*.py"] if settings.trust_remote_code else []
        self.folder = self._fetch(_SMALL_FILES + code)
        if not (self.folder / "config.json").is_file():
            raise ModelError(f"{name} has no config.json, so it is not a transformers checkpoint")
        with self.reading("files"):
            for path in self._parsed_files():
                with path.open("rb") as file:
                    if file.read(3) == codecs.BOM_UTF8:
                        raise ModelError(f"{path.name} starts with a byte-order mark; save it as plain UTF-8")

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Reports any failure as this model's. The libraries raise all kinds of errors for a damaged file."""
        try:
            yield
        except BackendFailed:
            raise
        except ModelError as error:
            raise ModelError(f"cannot serve {self.name}: {error}") from error
        except Exception as error:
            if isinstance(error, json.JSONDecodeError | UnicodeDecodeError):  # neither names its file
                what = next((f"file {path.name}" for path in self._parsed_files() if _damaged(path)), what)
            hint = " (pass --trust-remote-code to allow it)" if "trust_remote_code" in str(error) else ""
            raise ModelError(f"cannot read the {what} of {self.name}: {error}{hint}") from error

    @cached_property
    def config(self) -> PreTrainedConfig:
        with self.reading("config"):
            config: PreTrainedConfig = AutoConfig.from_pretrained(
                self.folder, trust_remote_code=self._settings.trust_remote_code
            )
        return config

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        config = self.config
        with self.reading("tokenizer"):
            tokenizer: Any = AutoTokenizer.from_pretrained(
                self.folder, config=config, trust_remote_code=self._settings.trust_remote_code
            )
        # Given no tokenizer files, transformers makes one up from the special tokens alone.
        if len(tokenizer.get_vocab()) <= len(tokenizer.added_tokens_decoder):
            raise ModelError(f"{self.name} has no tokenizer files, such as tokenizer.json")
        return tokenizer  # type: ignore[no-any-return]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.tokenizer.get_vocab(), self.tokenizer.added_tokens_decoder)

    def weight_files(self) -> list[Path]:
        pickled = self._settings.load_format == "pt"
        single = "pytorch_model.bin" if pickled else "model.safetensors"
        index = self.folder / f"{single}.index.json"
        with self.reading("weight index"):
            names = (
                sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                if index.exists()
                else [single]
            )
        self._fetch(names)
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            hint = "; pickle weights can run code, so they load only with --load-format pt"
            raise ModelError(f"{self.name} has no {missing[0]}{'' if pickled or index.exists() else hint}")
        return [self.folder / name for name in names]

    def _parsed_files(self) -> list[Path]:
        return [self.folder / name for name in _PARSED_FILES if (self.folder / name).is_file()]

    def _fetch(self, patterns: list[str]) -> Path:
        if self._local:
            return Path(self.name).expanduser()
        if self.name.startswith((".", "/", "~")) or self.name.count("/") > 1:
            raise ModelError(f"{self.name} is not a folder")
        repository, revision = self._repository, self._revision
        try:
            snapshot = Path(
                huggingface_hub.snapshot_download(
                    repository,
                    revision=revision or None,
                    cache_dir=self._settings.download_dir,
                    allow_patterns=patterns,
                    ignore_patterns=["*/*"],
                )
            )
        except GatedRepoError as error:
            raise ModelError(
                f"{repository} is gated: accept its terms on the Hub and set HF_TOKEN"
            ) from error
        except RevisionNotFoundError as error:
            raise ModelError(f"{repository} has no revision {revision!r}") from error
        except RepositoryNotFoundError as error:
            raise ModelError(
                f"{repository} is neither a folder nor a model on the Hub; for a private one, set HF_TOKEN"
            ) from error
        except Exception as error:  # the HTTP client's errors share no base class with the Hub's
            raise ModelError(f"{self.name} is not a folder, and downloading it failed: {error}") from error
        # A branch can move between two fetches, so later ones ask for this commit, which names the folder.
        self._revision = snapshot.name
        return snapshot


def _damaged(path: Path) -> bool:
    try:
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".json":
            json.loads(text)
    except ValueError:
        return True
    return False
