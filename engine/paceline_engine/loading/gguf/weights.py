"""A GGUF file's tensors, by their names in the transformers model. Quantised blocks stay as they are."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch

from paceline_engine.errors import ModelError
from paceline_engine.loading.gguf.file import GgufFile, MappedFiles
from paceline_engine.loading.gguf.layouts import column_order, original_values, row_order
from paceline_engine.loading.gguf.stored import FLOAT_TYPES, StoredTensor
from paceline_engine.loading.gguf.tensor_names import Place, TensorNames
from paceline_engine.quant.ggml import BlockType, BlockWeight
from paceline_engine.quant.microscaling import from_ggml_mxfp4
from paceline_engine.quant.weight import Weight, columns, dequantized


class GgufWeights:
    """Maps a file when one of its tensors is first read."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self._names, self._mapped = file, TensorNames(file), MappedFiles()

    def find(self, name: str) -> StoredTensor | None:
        return self.file.tensors.get(self._names.place(name).tensor)

    def check(self, name: str, *shape: int) -> StoredTensor:
        """Raises ModelError unless the file has it in this shape. Reads no weights."""
        place = self._names.place(name)
        tensor = self.file.tensor(place.tensor)
        if place.expert is not None:
            rows = shape[0] * (1 if place.half is None else 2)
            shape = self.file.size(".expert_count"), rows, *shape[1:]
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise ModelError(
                f"{tensor.name} has shape {list(tensor.shape)}, but its metadata calls for {list(shape)}"
            )
        return tensor

    def matrix(self, name: str, outputs: int, inputs: int) -> Callable[[], Weight]:
        """Checks it now, and reads it when called."""
        self.check(name, outputs, inputs)
        return partial(self._read, self._names.place(name), outputs)

    def dense(self, name: str, *shape: int) -> torch.Tensor:
        """For what has no quantised form here, such as norms, biases and routers."""
        tensor = self.check(name, *shape)
        rows = shape[0] if len(shape) > 1 or tensor.kind in FLOAT_TYPES else 1
        values = dequantized(self._read(self._names.place(name), rows))
        return original_values(self.file, tensor.name, values.reshape(shape))

    def _read(self, place: Place, rows: int) -> Weight:
        tensor = self.file.tensors[place.tensor]
        data = self._mapped.data(tensor)
        if place.expert is not None:
            halves = 1 if place.half is None else 2
            data = data.view(self.file.size(".expert_count"), halves, -1)[place.expert, place.half or 0]
        data = data.view(rows, -1)
        if (order := row_order(self.file, tensor.name, rows)) is not None:
            data = data[order]
        weight: Weight = data
        if tensor.kind == "MXFP4":
            weight = from_ggml_mxfp4(data, tensor.name)
        elif tensor.kind not in FLOAT_TYPES:
            weight = BlockWeight(cast(BlockType, tensor.kind), data)
        order = column_order(self.file, tensor.name, weight.shape[1])
        return weight if order is None else columns(weight, order)
