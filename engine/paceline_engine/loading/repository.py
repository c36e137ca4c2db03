"""A model's files, in a folder or on the Hugging Face Hub. Each is downloaded only when asked for."""

import glob
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import (
    GatedRepoError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from paceline_engine.errors import ModelError

log = logging.getLogger(__name__)

# The only files that are wanted from subfolders too: a tokenizer's further chat templates are in one.
TEMPLATES = "*.jinja"


class Repository:
    """`name` is a folder, a Hub id, or id@revision. The files that match `patterns` are fetched at once."""

    def __init__(
        self, name: str, patterns: Sequence[str], cache: str | None, revision: str | None = None
    ) -> None:
        self.name, self._cache = name, cache
        self.download_failure = ""  # why the cache had to stand in for the Hub, if it did
        self._local = Path(name).expanduser().is_dir()
        self._id, _, in_name = name.partition("@")
        self._revision = in_name or revision
        if self._local:
            if revision:
                log.warning("--revision has no effect on %s, which is a folder", name)
            self.folder = Path(name).expanduser()
            return
        if name.startswith((".", "/", "~")) or self._id.count("/") > 1:
            raise ModelError(f"{name} is not a folder")
        if revision and revision != self._revision:
            raise ModelError(f"{name} and --revision {revision} name different revisions")
        self.folder = self._snapshot(patterns)
        # A branch can move between two fetches, so later ones ask for this commit, which names the folder.
        self._revision = self.folder.name

    def fetch(self, patterns: Sequence[str]) -> None:
        """Afterwards `folder` has those that exist and can be had."""
        if not self._local:
            self._snapshot(patterns)

    def fetch_files(self, names: Sequence[str]) -> list[Path]:
        """Raises ModelError if one cannot be had."""
        self.fetch([glob.escape(name) for name in names])
        return self.present(names)

    def present(self, names: Sequence[str]) -> list[Path]:
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            raise self.lacking(missing[0])
        return [self.folder / name for name in names]

    def lacking(self, name: str, hint: str = "") -> ModelError:
        if self.download_failure:
            hint = f" in the cache, and downloading failed: {self.download_failure}{hint}"
        return ModelError(f"{self.name} has no {name}{hint}")

    def file_names(self, *, subfolders: bool = False) -> list[str]:
        """Fetched or not. On disk, `subfolders` goes one level down, as the folder may be any at all."""
        if self._local or self.download_failure:
            paths = [*self.folder.iterdir(), *(self.folder.glob("*/*") if subfolders else ())]
            return sorted(path.relative_to(self.folder).as_posix() for path in paths if path.is_file())
        try:
            names = huggingface_hub.HfApi().list_repo_files(self._id, revision=self._revision)
        except Exception as error:  # the HTTP client's errors share no base class with the Hub's
            self.download_failure = str(error)
            return self.file_names(subfolders=subfolders)
        return sorted(name for name in names if subfolders or "/" not in name)

    def _snapshot(self, patterns: Sequence[str]) -> Path:
        try:
            return self._download(patterns)
        except GatedRepoError as error:
            raise ModelError(f"{self._id} is gated: accept its terms on the Hub and set HF_TOKEN") from error
        except RevisionNotFoundError as error:
            raise ModelError(f"{self._id} has no revision {self._revision!r}") from error
        except RepositoryNotFoundError as error:
            raise ModelError(
                f"{self._id} is neither a folder nor a model on the Hub; for a private one, set HF_TOKEN"
            ) from error
        except Exception as error:
            if isinstance(error, LocalEntryNotFoundError):
                # The Hub is out of reach. transformers caches only the files that it reads, which may do.
                with suppress(LocalEntryNotFoundError):
                    snapshot = self._download([], cached_only=True)
                    self.download_failure = str(error)
                    log.warning("using the files of %s that are in the cache: %s", self.name, error)
                    return snapshot
            raise ModelError(f"{self.name} is not a folder, and downloading it failed: {error}") from error

    def _download(self, patterns: Sequence[str], *, cached_only: bool = False) -> Path:
        return Path(
            huggingface_hub.snapshot_download(
                self._id,
                revision=self._revision,
                cache_dir=self._cache,
                allow_patterns=list(patterns),
                ignore_patterns=[f"*/{pattern}" for pattern in patterns if pattern != TEMPLATES],
                local_files_only=cached_only,
            )
        )
