"""A draft head's steps on the Triton kernels, in CUDA graphs."""

import torch

from paceline_engine.backends.cuda.forward import CudaForward
from paceline_engine.backends.cuda.modules import Linear, StepAttention, using_kernels
from paceline_engine.backends.cuda.step import Step
from paceline_engine.backends.cuda.uploads import Uploads
from paceline_engine.backends.head_forward import HeadForward
from paceline_engine.cache.pool import KVPool
from paceline_engine.models.projections import modules_of
from paceline_engine.parallel.config import SINGLE_RANK
from paceline_engine.settings import EngineSettings


class CudaHeadForward(CudaForward):
    def __init__(self, modules: HeadForward, uploads: Uploads, settings: EngineSettings) -> None:
        super().__init__(_HeadModel(modules), modules, uploads, SINGLE_RANK, settings)
        self._takes_hidden = True
        self._result_size = modules.head.state_size + modules.head.logit_inputs
        for _, linear in modules_of(modules.output, Linear):
            linear.out_dtype = torch.float32  # as the target's logits, whose close calls it has to guess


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
