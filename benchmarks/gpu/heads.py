"""Draft heads at their published shapes, on the real backend and the meta device."""

import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu.batches import NUCLEUS
from benchmarks.gpu.launches import Launch, intercepting, launches_of
from benchmarks.gpu.meta import META, quantized, without_values
from paceline_engine.backends.cuda.backend import CudaBackend
from paceline_engine.batch import StepOutput
from paceline_engine.cache.pages import pages_for
from paceline_engine.drafting.growth import Node
from paceline_engine.drafting.head_rounds import new_round
from paceline_engine.head_runner import Context, HeadRunner
from paceline_engine.loading.heads.loader import load_head
from paceline_engine.loading.heads.reading import ReadHead
from paceline_engine.loading.heads.rehearsal import rehearse_head
from paceline_engine.models import projections
from paceline_engine.models.families import family_of
from paceline_engine.models.heads.base import Head
from paceline_engine.models.heads.dflash import DFlash
from paceline_engine.models.heads.eagle3 import Eagle3
from paceline_engine.models.heads.mtp import Mtp
from paceline_engine.models.heads.outputs import DraftVocabulary, Output, WholeVocabulary
from paceline_engine.parallel.group import Group
from paceline_engine.sampling.processors import LogitsProcessors, Penalties
from paceline_engine.sampling.samples import SampleRequest
from paceline_engine.settings import EngineSettings, HeadSettings

_CONTEXT = 1024
_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"


def _fields(model_type: str, layers: int, head_size: int, *sizes: int) -> dict[str, Any]:
    named = dict(zip(_SIZES, sizes, strict=True))
    return {"model_type": model_type, "num_hidden_layers": layers, "head_dim": head_size, **named}


_QWEN35_2B = _fields("qwen3_5_text", 24, 256, 248320, 2048, 6144, 8, 2)
_LLAMA_8B = _fields("llama", 32, 128, 128256, 4096, 14336, 32, 8)
_QWEN3_8B = _fields("qwen3", 36, 128, 151936, 4096, 12288, 32, 8)
DFLASH = _QWEN3_8B | {"num_hidden_layers": 5, "mask_token_id": 0, "target_layer_ids": [1, 9, 17, 25, 33]}


def _mtp(target: Any) -> Head:
    layout = family_of(target).mtp
    assert layout
    return Mtp(layout, target)


# The target's config, and what builds the head from the target.
HEADS: dict[str, tuple[dict[str, Any], Callable[[Any], Head]]] = {
    "Qwen3.5 2B, MTP": (_QWEN35_2B, _mtp),
    "Llama 3.1 8B, EAGLE-3": (_LLAMA_8B, partial(Eagle3, _LLAMA_8B | {"draft_vocab_size": 32000})),
    "Qwen3 8B, DFlash": (_QWEN3_8B, partial(DFlash, DFLASH)),
}


def rehearsed_head(name: str) -> tuple[HeadRunner, list[Launch]]:
    """With the default settings. Also gives the launches of its loading."""
    (fields, build), settings = HEADS[name], EngineSettings()
    with META:
        target = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields), dtype=torch.bfloat16)
        head = build(target).bfloat16()
    for module in target, head:
        projections.insert_placeholders(module)
    head.adapt()
    table, backend = target.get_input_embeddings().weight, CudaBackend(META, Group(), 1, settings)
    # What building and rehearsing the target would leave.
    backend.taps, backend._dtype, backend._kv_dtype = sorted(head.taps), table.dtype, table.dtype
    backend.modules = SimpleNamespace(activations=table.dtype, hidden_size=table.shape[1])
    read = ReadHead(name, head, _output(head, target), table.detach(), own_table=True, quantized=False)
    launches: list[Launch] = []
    with without_values(), patch.object(projections, "quantise", lambda x, kind: quantized(kind, *x.shape)):
        with intercepting(META, launches.append):
            runner = load_head(read, HeadSettings(), backend, None, sys.maxsize)
        launches += launches_of(partial(rehearse_head, runner, table.dtype, settings))
    return runner, launches


def _output(head: Head, target: Any) -> Output:
    matrix, vocabulary = target.get_output_embeddings(), target.config.vocab_size
    if not head.draft_vocabulary:
        return WholeVocabulary(matrix, vocabulary)
    matrix.take_rows(slice(head.draft_vocabulary))
    return DraftVocabulary(matrix, torch.arange(head.draft_vocabulary), vocabulary)


def round_launches(head: HeadRunner, sequences: int, unread: int, vocabulary: int) -> list[list[Launch]]:
    """Those of a round's first step, and of a later one with two leaves for each sequence."""
    width = len(head.backend.taps) * head.backend.modules.hidden_size
    hidden = torch.empty(unread, width, dtype=head.modules.activations, device=META)
    context = Context(_CONTEXT, hidden, [0] * unread, [0] * pages_for(_CONTEXT + unread))
    round_, roots = new_round(head, [context] * sequences, vocabulary), [Node(0) for _ in range(sequences)]
    leaves = {index: [Node(1, parent=root), Node(2, parent=root)] for index, root in enumerate(roots)}

    def sample(logits: torch.Tensor) -> None:
        request = SampleRequest(NUCLEUS, LogitsProcessors(Penalties(), (), ()), 0, [()] * len(logits), 4)
        rows = [range(len(logits))]
        head.backend.sampler([request], rows)(StepOutput(logits, rows))

    return [
        launches_of(lambda: sample(round_.start(roots))),
        launches_of(lambda: sample(round_.grow(leaves))),
    ]


def in_and_outside_graph(head: HeadRunner, vocabulary: int) -> tuple[int, list[int]]:
    """For one sequence: the launches in the graph of a round's first step, and outside each step's graph."""
    whole = round_launches(head, 1, 3, vocabulary)
    replays: dict[int, Callable[[], torch.Tensor]] = vars(head._forward)["_replays"]
    results: dict[int, torch.Tensor] = {}
    launches_of(lambda: results.update({rows: replay() for rows, replay in replays.items()}))
    with patch.dict(replays, {rows: partial(results.__getitem__, rows) for rows in replays}):
        outside = [len(step) for step in round_launches(head, 1, 3, vocabulary)]
    return len(whole[0]) - outside[0], outside
