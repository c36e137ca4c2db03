"""A model's config, tokenizer and weight files, as the flags choose them."""

import codecs
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from paceline_engine.errors import BackendFailed, ModelError
from paceline_engine.loading.gguf.architectures import architecture_of, config_fields
from paceline_engine.loading.gguf.file import GgufFile
from paceline_engine.loading.gguf.locating import locate, refuse_without_quant
from paceline_engine.loading.gguf.naming import is_gguf
from paceline_engine.loading.gguf.tokenizer import read_tokenizer
from paceline_engine.loading.overrides import overridden
from paceline_engine.loading.repository import TEMPLATES, Repository
from paceline_engine.loading.weight_files import fetch_weights, refuse_adapter
from paceline_engine.settings import EngineSettings
from paceline_engine.vocabulary import Vocabulary

_SMALL_FILES = ["*.json", TEMPLATES, "*.model", "*.tiktoken", "*.txt"]
# transformers cannot parse these after a byte-order mark, or would copy the mark into every prompt.
_MODEL_FILES = ["config.json", "model.safetensors.index.json", "pytorch_model.bin.index.json"]
_TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]


class Checkpoint:
    """`name` is a folder, a Hub id or id@revision, whose weights are fetched only when asked for.

    Or it is a GGUF file or id:QUANT. `folder` is then that file, so that no file beside it is read.
    """

    def __init__(self, name: str, settings: EngineSettings) -> None:
        self.name = name
        self._settings = settings
        patterns = _SMALL_FILES + (["*.py"] if settings.trust_remote_code else [])
        self.gguf: GgufFile | None = None
        if is_gguf(name):
            paths = locate(name, settings.download_dir, settings.revision)
            with self.reading("header"):
                self.gguf, self.folder = GgufFile(paths), paths[0]
                architecture_of(self.gguf)  # the first thing to refuse
        else:
            self._repository = Repository(name, patterns, settings.download_dir, settings.revision)
            self.folder = self._repository.folder
            if not (self.folder / "config.json").is_file():
                refuse_adapter(self._repository)
                refuse_without_quant(self._repository)
                raise ModelError(f"{name} has no config.json, so it is not a transformers checkpoint")
        self.tokenizer_folder, self._tokenizer_gguf = self.folder, self.gguf
        if (given := settings.tokenizer) and given != name:
            try:
                if is_gguf(given):
                    self._tokenizer_gguf = GgufFile(locate(given, settings.download_dir))
                    self.tokenizer_folder = self._tokenizer_gguf.paths[0]
                else:
                    self._tokenizer_gguf = None
                    self.tokenizer_folder = Repository(given, patterns, settings.download_dir).folder
            except ModelError as error:
                raise ModelError(f"--tokenizer: {error}") from error
        with self.reading("files"):
            for path in self._parsed_files():
                with path.open("rb") as file:
                    if file.read(3) == codecs.BOM_UTF8:
                        raise ModelError(
                            f"{self._shown(path)} starts with a byte-order mark; save it as plain UTF-8"
                        )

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
                damaged = filter(_damaged, self._parsed_files())
                what = next((f"file {self._shown(path)}" for path in damaged), what)
            hint = " (pass --trust-remote-code to allow it)" if "trust_remote_code" in str(error) else ""
            cause = f"unknown or missing name {error}" if isinstance(error, KeyError) else error
            raise ModelError(f"cannot read the {what} of {self.name}: {cause}{hint}") from error

    @cached_property
    def config_fields(self) -> dict[str, Any]:
        """config.json, or what a GGUF file's metadata amounts to, with --hf-overrides applied."""
        with self.reading("config"):
            if self.gguf:
                return overridden(config_fields(self.gguf), self._settings.hf_overrides or {})
            fields = json.loads((self.folder / "config.json").read_bytes())
            if not (isinstance(fields, dict) and isinstance(fields.get("text_config") or {}, dict)):
                raise ModelError("its config.json, or the text_config in it, is not a JSON object")
            return overridden(fields, self._settings.hf_overrides or {})

    @cached_property
    def config(self) -> PreTrainedConfig:
        if not (self._settings.hf_overrides or self.gguf):
            return self._read_config(self.folder, "config")
        # Overrides that transformers applies itself skip its checks, and the fields that it derives.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(self.config_fields))
            for code in self.folder.glob("*.py"):
                Path(folder, code.name).symlink_to(code.absolute())
            what = "config, with --hf-overrides," if self._settings.hf_overrides else "metadata"
            config = self._read_config(Path(folder), what)
        config.name_or_path = str(self.folder)
        return config

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        config, folder, given = self.config, self.tokenizer_folder, self._settings.tokenizer
        with self.reading(f"--tokenizer {given}" if given else "tokenizer"):
            if self._tokenizer_gguf:
                return read_tokenizer(self._tokenizer_gguf)
            # A config can decide the tokenizer's class, so another model's tokenizer goes by that model's.
            has_own = folder != self.folder and (folder / "config.json").is_file()
            try:
                tokenizer: Any = AutoTokenizer.from_pretrained(
                    folder,
                    config=None if has_own else config,
                    trust_remote_code=self._settings.trust_remote_code,
                )
            except Exception:
                _check_sentencepiece(folder)
                raise
        # Given no tokenizer files, transformers makes one up from the special tokens alone.
        if len(tokenizer.get_vocab()) <= len(tokenizer.added_tokens_decoder):
            owner = f"--tokenizer {given}" if given else self.name
            hint = "" if given else "; name a folder or model that has them with --tokenizer"
            raise ModelError(f"{owner} has no tokenizer files, such as tokenizer.json{hint}")
        return tokenizer  # type: ignore[no-any-return]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.tokenizer.get_vocab(), self.tokenizer.added_tokens_decoder)

    def weight_files(self) -> list[Path]:
        return self.gguf.paths if self.gguf else self._weight_files

    @cached_property
    def _weight_files(self) -> list[Path]:
        named = self.config_fields.get("transformers_weights")
        pickles = self._settings.load_format == "pt"
        return fetch_weights(self._repository, named and str(named), pickles=pickles)

    def _read_config(self, folder: Path, what: str) -> PreTrainedConfig:
        with self.reading(what):
            config: PreTrainedConfig = AutoConfig.from_pretrained(
                folder, trust_remote_code=self._settings.trust_remote_code
            )
        return config

    def _parsed_files(self) -> list[Path]:
        places = (self.folder, _MODEL_FILES), (self.tokenizer_folder, _TOKENIZER_FILES)
        found = (path for folder, patterns in places for each in patterns for path in folder.glob(each))
        return [path for path in found if path.is_file()]

    def _shown(self, path: Path) -> Path:
        return path.relative_to(self.folder) if path.is_relative_to(self.folder) else path


def _check_sentencepiece(folder: Path) -> None:
    """transformers takes a tokenizer.model that it cannot parse for tiktoken's, and asks for that package."""
    path = folder / "tokenizer.model"
    if path.is_file() and not (folder / "tokenizer.json").is_file():
        try:
            SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise ModelError(
                "there is no tokenizer.json, and tokenizer.model is damaged or not in SentencePiece's format"
            ) from error


def _damaged(path: Path) -> bool:
    try:
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".json":
            json.loads(text)
    except ValueError:
        return True
    return False
