"""A GGUF model, whole or split: its metadata, and its tensors as they are stored."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from paceline_engine.errors import ModelError
from paceline_engine.loading.gguf.stored import FLOAT_TYPES, StoredTensor

T = TypeVar("T", bound=int | float | str)

DTYPES = dict(zip(FLOAT_TYPES, (torch.float32, torch.float16, torch.bfloat16), strict=True))

_DESCRIPTIONS = {int: "a whole number", float: "a number", bool: "true or false", str: "a string"}


class GgufFile:
    """Reads only the headers. In a key of the metadata, a leading dot stands for the architecture's name."""

    def __init__(self, paths: Sequence[Path]) -> None:
        from paceline_engine.loading.gguf.header import read_header

        self.paths = list(paths)
        self.tensors: dict[str, StoredTensor] = {}
        for index, path in enumerate(paths):
            metadata, tensors = read_header(path)
            if not index:
                self._metadata = metadata
            _check_part(path, metadata, index, len(paths))
            self.tensors |= {tensor.name: tensor for tensor in tensors}
        if (stated := self._metadata.get("split.tensors.count")) not in (None, len(self.tensors)):
            raise ModelError(
                f"its parts are not of one model: they hold {len(self.tensors)} tensors, not {stated}"
            )
        self.architecture = self.require("general.architecture", str)

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self._metadata.get(self._full(key))
        return None if value is None else self._checked(key, value, kind)

    def require(self, key: str, kind: type[T]) -> T:
        if (value := self.get(key, kind)) is None:
            raise ModelError(f"its metadata lacks {self._full(key)}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        size = self.require(key, int) if default is None else self.get(key, int) or default
        if size < 1:
            raise ModelError(f"its metadata has {self._full(key)} = {size}, which must be at least 1")
        return size

    def is_array(self, key: str) -> bool:
        return isinstance(self._metadata.get(self._full(key)), list)

    def array(self, key: str, kind: type[T], length: int | None = None) -> list[T]:
        if not self.is_array(key):
            raise ModelError(f"its metadata lacks the array {self._full(key)}")
        values: list[T] = self._metadata[self._full(key)]
        if length not in (None, len(values)):
            raise ModelError(f"its metadata has {len(values)} values in {self._full(key)}, and not {length}")
        if values:  # they all have one type
            self._checked(key, values[0], kind)
        return values

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise ModelError(f"it lacks the tensor {name}")
        return self.tensors[name]

    @property
    def quantization(self) -> str | None:
        """Such as "Q4_K_M". None if every tensor holds plain floats."""
        from gguf import LlamaFileType

        kinds = [kind for kind in self._matrix_types() if kind not in FLOAT_TYPES]
        names = {each.value: each.name.removeprefix("MOSTLY_") for each in LlamaFileType}
        stated = names.get(self._metadata.get("general.file_type"), "")  # type: ignore[arg-type]
        return stated if stated.startswith(tuple(kinds)) else next(iter(kinds), None)

    @property
    def dtype(self) -> torch.dtype:
        """That of most weights. For a quantised file it only decides the activations on a GPU, and the KV."""
        return torch.bfloat16 if self.quantization else DTYPES[next(iter(self._matrix_types()), "F32")]

    def _matrix_types(self) -> list[str]:
        """The one with the most weights first."""
        weights = Counter[str]()
        for tensor in self.tensors.values():
            if len(tensor.shape) > 1:
                weights[tensor.kind] += math.prod(tensor.shape)
        return [kind for kind, _ in weights.most_common()]

    def _full(self, key: str) -> str:
        return self.architecture + key if key.startswith(".") else key

    def _checked(self, key: str, value: Any, kind: type[T]) -> T:
        if type(value) is not kind and (type(value), kind) != (int, float):
            shown = "an array" if isinstance(value, list) else repr(value)[:40]
            raise ModelError(f"its metadata has {shown} for {self._full(key)}, not {_DESCRIPTIONS[kind]}")
        return value  # type: ignore[no-any-return]


class MappedFiles:
    """A file stays mapped while this object, or a tensor from it, is alive."""

    def __init__(self) -> None:
        self._files: dict[Path, torch.Tensor] = {}

    def data(self, tensor: StoredTensor) -> torch.Tensor:
        """Floats in the tensor's shape. For a quantised type, the last dimension is a row's bytes."""
        path = tensor.path
        if path not in self._files:
            self._files[path] = torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8)
        data = self._files[path][tensor.offset : tensor.offset + tensor.nbytes]
        return data.view(DTYPES.get(tensor.kind, torch.uint8)).view(*tensor.shape[:-1], -1)


def _check_part(path: Path, metadata: dict[str, Any], index: int, count: int) -> None:
    number, total = metadata.get("split.no", 0), metadata.get("split.count") or 1
    if not (isinstance(number, int) and isinstance(total, int)):
        raise ModelError(f"{path.name} has a damaged header: its part number is not a whole number")
    if (number, total) != (index, count):
        raise ModelError(
            f"{path.name} holds part {number + 1} of {total}, so its name must end in "
            + (f"-{number + 1:05}-of-{total:05}.gguf" if total > 1 else ".gguf, without a part number")
        )
