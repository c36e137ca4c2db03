"""Gives a draft head the tensors of its files. Matrices become placeholders, which are read when packed."""

import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from paceline_engine.errors import ModelError
from paceline_engine.loading.stored_types import Tensors, is_unquantized
from paceline_engine.models.heads.base import Head
from paceline_engine.models.heads.outputs import Clusters, DraftVocabulary, Output, WholeVocabulary
from paceline_engine.models.projections import Projection, insert_placeholders, modules_of
from paceline_engine.quant.scheme import Scheme, Stored
from paceline_engine.quant.weight import dequantized

# Vocabulary maps, and copies of the target's tensors.
_TRAINING_ONLY = {"t2d", "d2t", "embed_tokens", "lm_head", "verifier_lm_head", "verifier_norm"}


@dataclass
class HeadFiles:
    tensors: Tensors
    scheme: Scheme | None
    _taken: set[str] = field(default_factory=set)  # tensors' names, and quantised matrices' prefixes

    @property
    def quantized(self) -> bool:
        return self.scheme is not None

    def unused(self) -> list[str]:
        """The tensors that nothing has asked for, apart from those that only training needs."""
        spent = self._taken | _TRAINING_ONLY
        return sorted(name for name in self.tensors if not {name, name.rpartition(".")[0]} & spent)

    def has(self, name: str) -> bool:
        """Also if the weight is quantised, and so stored under other names."""
        prefix = name.removesuffix(".weight")
        return name in self.tensors or bool(self.scheme and self.scheme.holds(self.tensors, prefix))

    def take(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self.tensors:
            raise ModelError(f"its files lack {name}")
        if (found := self.tensors[name]).shape != shape:
            raise ModelError(
                f"{name} has shape {list(found.shape)}, but its config and the target call for {list(shape)}"
            )
        self._taken.add(name)
        return found

    def matrix(self, prefix: str, outputs: int, inputs: int) -> Projection:
        if self.scheme and self.scheme.holds(self.tensors, prefix):
            return Projection(
                partial(self.scheme.read, self._stored(prefix, outputs, inputs)), outputs, inputs
            )
        return Projection(self.dense(f"{prefix}.weight", outputs, inputs).detach, outputs, inputs)

    def dense(self, name: str, *shape: int) -> torch.Tensor:
        """Some tools also quantise routers or embeddings, which have no quantised form here."""
        prefix, _, leaf = name.rpartition(".")
        if leaf == "weight" and len(shape) == 2 and self.scheme and self.scheme.holds(self.tensors, prefix):
            return self.scheme.read(self._stored(prefix, *shape)).dense()
        if not is_unquantized(found := self.take(name, *shape)):
            raise ModelError(f"{name} is quantised, in a format that its config does not describe")
        return found

    def token_ids(self, name: str, count: int, limit: int, *, offsets: bool = False) -> torch.Tensor:
        ids = self.take(name, count).long() + (torch.arange(count) if offsets else 0)
        if not 0 <= ids.min() <= ids.max() < limit:
            raise ModelError(f"{name} names tokens that the target's vocabulary of {limit} lacks")
        return ids

    def _stored(self, prefix: str, outputs: int, inputs: int) -> Stored:
        self._taken.add(prefix)
        return Stored(self.tensors, prefix, outputs, inputs)


def fill(head: Head, files: HeadFiles) -> None:
    """What the head has copied from the target is left as it is."""
    matrices = {f"{name}.weight" for name, _ in modules_of(head, nn.Linear)}
    found = {}
    for name, empty in head.state_dict().items():
        if name in matrices or name.startswith(head.borrowed):
            continue
        stored = head.stored_name(name)
        # Experts that are not stacked in one tensor are read below, a matrix at a time.
        if ".experts." not in name or is_unquantized(files.tensors.get(stored)):
            found[name] = files.dense(stored, *empty.shape)
    borrowed = {projection for _, projection in modules_of(head, Projection)}
    head.requires_grad_(False).load_state_dict(found, strict=False, assign=True)
    insert_placeholders(head)
    for name, projection in modules_of(head, Projection):
        if projection not in borrowed and getattr(projection.source(), "is_meta", False):
            prefix = head.stored_name(name.replace(".mlps.", "."))
            projection.source = files.matrix(prefix, projection.outputs, projection.inputs).source
    head.adapt()


def check_matrices(*modules: nn.Module) -> None:
    """A quantised matrix is checked only as it is read, which is otherwise after the target is packed."""
    for module in modules:
        for _, projection in modules_of(module, Projection):
            projection.source()


def own_embedding(head: Head, files: HeadFiles, target: Any) -> torch.Tensor | None:
    """None if it uses the target's."""
    rows, width = target.get_input_embeddings().weight.shape
    if (name := head.embedding_name) and (files.has(name) or head.embedding_size != width):
        return files.dense(name, rows, head.embedding_size)
    return None


def output_of(head: Head, files: HeadFiles, target: Any, vocabulary: int) -> Output:
    """`vocabulary` is how many of the target's ids are in use."""
    theirs: Projection = target.get_output_embeddings()
    if not (head.output_name and head.draft_vocabulary):
        return WholeVocabulary(copy.copy(theirs), vocabulary)
    matrix = files.matrix(head.output_name, head.draft_vocabulary, head.logit_inputs)
    if head.clusters:
        count, top_k = head.clusters
        centroids = files.matrix("masked_embedding.centroids", count, head.logit_inputs)
        ids = files.token_ids("masked_embedding.token_ordering", *[theirs.outputs] * 2)
        return Clusters(centroids, dequantized(matrix.read()), ids, top_k, vocabulary)
    if head.draft_vocabulary == theirs.outputs:
        return WholeVocabulary(matrix, vocabulary)
    ids = files.token_ids("d2t", head.draft_vocabulary, theirs.outputs, offsets=True)
    return DraftVocabulary(matrix, ids, vocabulary)
