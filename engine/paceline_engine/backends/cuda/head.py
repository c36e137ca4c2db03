"""A draft head's steps on the Triton kernels, in CUDA graphs."""

from dataclasses import replace

import torch

from paceline_engine.backends.cuda.forward import CudaForward
from paceline_engine.backends.cuda.modules import StepAttention, using_kernels
from paceline_engine.backends.cuda.step import Step
from paceline_engine.backends.cuda.uploads import Uploads
from paceline_engine.backends.head_forward import HeadForward
from paceline_engine.cache.pool import KVPool
from paceline_engine.parallel.config import SINGLE_RANK
from paceline_engine.settings import EngineSettings

_MOST_GRAPH_ROWS = 128  # a head's steps seldom have more: prefill only stores keys and values


class CudaHeadForward(CudaForward):
    def __init__(self, modules: HeadForward, uploads: Uploads, settings: EngineSettings) -> None:
        rows = min(settings.max_num_batched_tokens, _MOST_GRAPH_ROWS)
        settings = replace(settings, max_num_batched_tokens=rows)
        super().__init__(_HeadModel(modules), modules, uploads, SINGLE_RANK, settings)
        self._takes_hidden = True
        self._result_size = modules.head.state_size + modules.head.logit_inputs


class _HeadModel:
    def __init__(self, modules: HeadForward) -> None:
        self._modules, self.hidden_dtype = modules, modules.activations

    def layers(self, step: Step, pool: KVPool, hidden: torch.Tensor | None) -> torch.Tensor:
        assert hidden is not None
        with using_kernels(step):
            return self._modules.layers(hidden, step.positions.long(), StepAttention(step, pool))

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        """The runner computes the logits, because their number varies."""
        return hidden
