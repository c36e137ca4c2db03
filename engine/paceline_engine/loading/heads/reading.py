"""Chooses a verifier's draft head, and reads it against the target's model."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from transformers import PreTrainedConfig

from paceline_engine.errors import ModelError
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.context import pin_frequencies
from paceline_engine.loading.gguf.naming import is_gguf
from paceline_engine.loading.gguf.weights import GgufWeights
from paceline_engine.loading.heads.gguf_files import GgufHeadFiles
from paceline_engine.loading.heads.methods import head_method
from paceline_engine.loading.heads.weights import HeadFiles, check_matrices, fill, output_of, own_embedding
from paceline_engine.loading.weights import map_weights
from paceline_engine.models.families import family_of
from paceline_engine.models.heads.assistant import Assistant
from paceline_engine.models.heads.base import Fields, Head
from paceline_engine.models.heads.dflash import DFlash
from paceline_engine.models.heads.eagle3 import Eagle3
from paceline_engine.models.heads.mtp import Mtp
from paceline_engine.models.heads.outputs import Output
from paceline_engine.models.projections import table_of
from paceline_engine.quant.formats import scheme_of
from paceline_engine.quant.weight import Table
from paceline_engine.settings import EngineSettings, HeadSettings

log = logging.getLogger(__name__)

_CLASSES: dict[str, Callable[[Fields, Any], Head]] = {
    "eagle3": Eagle3,
    "dflash": DFlash,
    "assistant": Assistant,
}
_UNUSED = (
    "the draft head %s has tensors that are not used (%s); if it is a newer variant, it will guess badly"
)


@dataclass(frozen=True)
class ReadHead:
    """Its matrices are placeholders, and its tensors still lie in the files."""

    name: str
    head: Head
    output: Output
    table: Table  # the embedding
    own_table: bool  # or else it is the target's
    quantized: bool  # in its files


class HeadReader:
    """A `target` argument is the target's whole transformers model, before it is cut to a rank's share."""

    def __init__(self, checkpoint: Checkpoint, engine: EngineSettings, settings: HeadSettings) -> None:
        self._target, self._engine, self.settings = checkpoint, engine, settings
        self._name = settings.checkpoint or "mtp"
        self._required = settings.required

    def check_config(self, target: Any) -> Head | None:
        """The head without weights, if the configs call for one. Raises ModelError if it does not fit."""
        with self.guarding():
            return self._build(target)
        return None

    def check(self, target: Any) -> None:
        """Refuses what it can without the target's weights."""
        if self.settings.checkpoint:
            self.read(target)
        elif self._required:
            self.check_config(target)

    def read(self, target: Any) -> ReadHead | None:
        with self.guarding():
            if not (head := self._build(target)):
                return None
            files, rows = self._files(), target.config.vocab_size
            if not self._required and not _has_tensors(head, files):  # fine-tunes and quantisers drop them
                log.info("the config of %s names an MTP head, but its files have none", self._target.name)
                return None
            head.find_layout(files.tensors)
            fill(head, files)
            pin_frequencies(head, None)
            output = output_of(head, files, target, self._target.vocabulary.usable_size(rows))
            if self._required:
                check_matrices(head, *([output] if head.draft_vocabulary else []))
            theirs, own = table_of(target.get_input_embeddings()), own_embedding(head, files, target)
            loaded = not target.get_input_embeddings().weight.is_meta
            if self.settings.checkpoint and loaded and (unused := files.unused()):
                log.warning(_UNUSED, self._name, ", ".join(unused[:5]))
            quantized = files.quantized
            if own is None or (loaded and isinstance(theirs, torch.Tensor) and torch.equal(own, theirs)):
                return ReadHead(self._name, head, output, theirs, own_table=False, quantized=quantized)
            return ReadHead(self._name, head, output, own, own_table=True, quantized=quantized)
        return None

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Reports a failure as the head's. If the head is optional, that is a warning, and the block ends."""
        head = f"the draft head {self._name}" if self.settings.checkpoint else "the MTP head"
        try:
            yield
        except Exception as error:
            cause = f"unknown or missing name {error} in its config" if isinstance(error, KeyError) else error
            problem = f"cannot use {head} with {self._target.name}: {cause}"
            if self._required:
                raise ModelError(problem) from error
            log.warning("%s; serving without it, as with --no-mtp", problem)
            log.debug("the head's failure", exc_info=True)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        if not self.settings.checkpoint:
            return self._target
        if is_gguf(self.settings.checkpoint):
            raise ModelError("a head is not read from a GGUF file of its own; name its original checkpoint")
        engine = replace(self._engine, revision=None, tokenizer=None, hf_overrides=None)
        return Checkpoint(self.settings.checkpoint, engine)

    def _build(self, target: Any) -> Head | None:
        family = family_of(target)
        if not self.settings.checkpoint:
            if self.settings.mtp == "off":
                return None
            if family.mtp is not None and getattr(target.config, family.mtp.count_field, None):
                with torch.device("meta"):
                    return Mtp(family.mtp, target)
            if self._required:
                raise ModelError("its config names no MTP layer of a supported family")
            return None
        fields = self._checkpoint.config_fields
        if not (method := head_method(fields)):
            raise ModelError(
                "its config is not that of a head; a draft model runs on a proposer, with --draft"
            )
        if method not in _CLASSES:
            raise ModelError(f"its method is {method}, and the supported ones are {', '.join(_CLASSES)}")
        if self.settings.method not in (None, method):
            raise ModelError(f"its method is {method}, and the flags ask for {self.settings.method}")
        if not family.model_types:
            raise ModelError(
                f"heads need a target of a listed family, and it is a {target.config.model_type}"
            )
        with torch.device("meta"):
            return _CLASSES[method](fields, target)

    def _files(self) -> HeadFiles:
        checkpoint, config = self._checkpoint, self._target.config
        if checkpoint.gguf:
            return GgufHeadFiles(GgufWeights(checkpoint.gguf))
        if checkpoint is not self._target:
            config = PreTrainedConfig()
            config.quantization_config = checkpoint.config_fields.get("quantization_config")
        return HeadFiles(map_weights(checkpoint), scheme_of(config, checkpoint.folder))


def _has_tensors(head: Head, files: HeadFiles) -> bool:
    return any(files.has(head.stored_name(name)) for name, _ in head.named_parameters())
