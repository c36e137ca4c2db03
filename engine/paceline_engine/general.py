"""The forward pass for any architecture: transformers' own modules, over our pages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import tqdm

from paceline_engine.attention import IMPLEMENTATION, Attender, PagedStep, ShapeProbe, attending
from paceline_engine.kv import KVPool
from paceline_engine.packing import PackedLinear, Packer
from paceline_engine.step import Span, output_rows, token_ids


class GeneralForward:
    """With a packer, linears and attention run in the native kernels; without, everything runs in torch."""

    pool: KVPool

    def __init__(self, model: PreTrainedModel, device: torch.device, packer: Packer | None) -> None:
        self._model: Any = model
        self._device = device
        self._native = packer is not None
        if packer:
            _inject(model, packer)
        else:
            self._model.to(device, torch.float32 if device.type == "cpu" else None)
        self.weight_bytes = sum(p.nbytes for p in model.parameters()) + (packer.packed_bytes if packer else 0)
        probe = ShapeProbe()
        self._call([Span([0, 0], 0, [])], probe)
        self.kv_shape = probe.shape()

    def attach(self, pool: KVPool) -> None:
        self.pool = pool

    def __call__(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        return self._call(spans, PagedStep(self.pool, spans, self._native))

    @torch.inference_mode()
    def plain(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """The last token's logits by the model's own attention, with no pages and no packing of sequences."""
        self._model.config._attn_implementation = "eager"
        return _to_numpy(
            self._model(torch.tensor([tokens], device=self._device), use_cache=False).logits[0, -1]
        )

    @torch.inference_mode()
    def _call(self, spans: Sequence[Span], attender: Attender) -> NDArray[np.float32]:
        positions = [position for span in spans for position in span.positions()[span.start :]]
        self._model.config._attn_implementation = IMPLEMENTATION
        with attending(attender):
            logits = self._model(
                input_ids=torch.tensor([token_ids(spans)], device=self._device),
                position_ids=torch.tensor([positions], device=self._device),
                logits_to_keep=torch.tensor(output_rows(spans), dtype=torch.long, device=self._device),
                use_cache=False,
            ).logits
        return _to_numpy(logits[0])


class _WideningEmbedding(nn.Module):
    """An embedding table that stays in its stored type and gives fp32 rows."""

    def __init__(self, original: nn.Embedding) -> None:
        super().__init__()
        self.weight = nn.Parameter(original.weight.detach().clone(), requires_grad=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return F.embedding(ids, self.weight).float()


def _inject(model: PreTrainedModel, packer: Packer) -> None:
    """Packs the linears and widens the rest. All is copied, so that the checkpoint's mapping can close."""
    names = [
        name for name, module in model.named_modules() if type(module) in (nn.Linear, Conv1D, nn.Embedding)
    ]
    for name in tqdm(names, desc="Packing weights", leave=False):
        module: Any = model.get_submodule(name)
        swapped = _WideningEmbedding(module) if type(module) is nn.Embedding else PackedLinear(module, packer)
        model.set_submodule(name, swapped)
    for module in model.modules():
        if not isinstance(module, _WideningEmbedding):
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if tensor.is_floating_point():
                    tensor.data = tensor.data.to(torch.float32, copy=True)


def _to_numpy(logits: torch.Tensor) -> NDArray[np.float32]:
    return logits.float().cpu().contiguous().numpy()
