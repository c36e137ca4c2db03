"""The forward pass for any architecture: transformers' own modules, over our pages."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from paceline_engine.backends.attention import IMPLEMENTATION, Attender, PagedStep, ShapeProbe, attending
from paceline_engine.backends.cpu.modules import PackedExperts, PackedLinear
from paceline_engine.backends.cpu.packing import Embedding, Packer
from paceline_engine.backends.reference.modules import TorchExperts, TorchLinear
from paceline_engine.batch import Batch, Span
from paceline_engine.cache.pool import KVPool
from paceline_engine.devices import activations_on
from paceline_engine.models.projections import Experts, Projection, modules_of
from paceline_engine.parallel.group import Group
from paceline_engine.parallel.sharding import MissingLayer, StageEnd, VocabParallelEmbedding


class TransformersForward:
    """With a packer, linears and attention run in the native kernels; without, everything runs in torch."""

    pool: KVPool

    def __init__(
        self, model: PreTrainedModel, device: torch.device, packer: Packer | None, group: Group
    ) -> None:
        self._model: Any = model
        self._device = device
        self._native = packer is not None
        self.activations = activations_on(device, model.dtype)
        self.width = model.config.get_text_config().hidden_size
        self._earlier_layers = [module for _, module in modules_of(model, MissingLayer)]
        _inject(model, device, self.activations, packer, group)
        tensors = {tensor.data_ptr(): tensor.nbytes for tensor in (*model.parameters(), *model.buffers())}
        self.weight_bytes = sum(tensors.values()) + (packer.packed_bytes if packer else 0)
        probe = ShapeProbe()
        self._call(
            Batch([Span([0, 0], 0, [])]),
            probe,
            torch.zeros(2, self.width, dtype=self.activations, device=device),
        )
        self.kv_shape = probe.shape()

    def attach(self, pool: KVPool) -> None:
        self.pool = pool

    def __call__(self, batch: Batch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        return self._call(batch, PagedStep(self.pool, batch, self._native), hidden)

    @torch.inference_mode()
    def plain(self, tokens: Sequence[int]) -> torch.Tensor:
        """The last token's logits by the model's own attention, with no pages and no packing of sequences."""
        self._use_attention("eager")
        logits: torch.Tensor = self._model(
            torch.tensor([tokens], device=self._device), use_cache=False
        ).logits
        return logits[0, -1]

    @torch.inference_mode()
    def _call(self, batch: Batch, attender: Attender, hidden: torch.Tensor | None) -> torch.Tensor:
        self._use_attention(IMPLEMENTATION)
        for layer in self._earlier_layers:
            layer.output = None if hidden is None else hidden[None]
        try:
            with attending(attender):
                output: torch.Tensor = self._model(
                    input_ids=torch.from_numpy(batch.tokens[None]).to(self._device),
                    position_ids=torch.from_numpy(batch.positions[None]).to(self._device),
                    logits_to_keep=torch.from_numpy(batch.output_rows).to(self._device),
                    use_cache=False,
                ).logits
        except StageEnd as end:
            output = end.hidden
        return output[0]

    def _use_attention(self, name: str) -> None:
        self._model.config._attn_implementation = name


def _inject(
    model: Any, device: torch.device, dtype: torch.dtype, packer: Packer | None, group: Group
) -> None:
    """Gives the stand-ins their weights, and moves the rest. All is copied, so that the files can close."""
    sets = [name for name, _ in modules_of(model, Experts)]
    names = [
        name
        for name, _ in modules_of(model, Projection)
        if not name.startswith(tuple(f"{each}." for each in sets))
    ]
    _move(model, device, dtype)
    head, table, rows = model.get_output_embeddings(), model.get_input_embeddings(), None
    for name in tqdm(names + sets, desc="Packing weights", leave=False):
        module: Any = model.get_submodule(name)
        if isinstance(module, Experts):
            partial = any(projection.partial for _, projection in modules_of(module, Projection))
            module = PackedExperts(module, packer) if packer else TorchExperts(module, device, dtype)
        elif packer and module is head and isinstance(table, VocabParallelEmbedding):
            matrix, rows = packer.pack_tied(head.read(), head.bias, table.rows)
            partial, module = False, PackedLinear(head, packer, matrix)
        else:
            partial = module.partial
            module = PackedLinear(module, packer) if packer else TorchLinear(module, device, dtype)
        if partial:
            module.register_forward_hook(lambda module, inputs, output: group.all_reduce_sum(output))
        model.set_submodule(name, module)
    if isinstance(table, VocabParallelEmbedding):
        rows = rows or (packer.keep_table(table.rows) if packer else _torch_rows(model, table, device))
        table.fill(rows, group, dtype)


def _torch_rows(model: Any, table: VocabParallelEmbedding, device: torch.device) -> Embedding:
    """A tied head's weight serves for both."""
    head, rows = model.get_output_embeddings(), table.rows.to(device, copy=True)
    if isinstance(head, TorchLinear) and torch.equal(head.weight, rows.to(head.weight.dtype)):
        rows = head.weight
    table.register_buffer("kept", rows)
    return lambda ids: F.embedding(ids, rows)


def _move(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Nothing is narrowed: rotary frequencies, for one, stay in fp32."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        widened = dtype == torch.float32 and tensor.is_floating_point()
        return tensor.to(device, dtype if widened else None, copy=True)

    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(moved(parameter), requires_grad=False))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, moved(buffer))
