"""The metadata and the tensor table of one GGUF file, read with the gguf package."""

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from paceline_engine.errors import ModelError
from paceline_engine.loading.gguf.naming import MAGIC
from paceline_engine.loading.gguf.stored import TYPES, StoredTensor

_LENGTH = struct.Struct("<Q")


def read_header(path: Path) -> tuple[dict[str, Any], list[StoredTensor]]:
    """Raises ModelError. Nothing in the result keeps the file open."""
    try:
        _check_start(path)
        reader = _Reader(path)
        metadata = {name: reader.value_of(field) for name, field in reader.fields.items()}
    except OSError as error:
        raise ModelError(f"cannot open {path.name}: {error.strerror}") from error
    except EOFError as error:
        raise ModelError(f"{path.name} is truncated or damaged: {error}") from error
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise ModelError(f"{path.name} has a damaged header: {error}") from error
    tensors = [
        StoredTensor(
            each.name,
            each.tensor_type.name,
            tuple(each.shape.tolist()[::-1]),
            path,
            each.data_offset,
            each.n_bytes,
        )
        for each in reader.tensors
    ]
    return metadata, tensors


def _check_start(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64)
    if not start.startswith(MAGIC):
        if start.startswith(b"version https://git-lfs"):
            cause = "it is a Git LFS pointer, so run `git lfs pull`"
        elif start.lstrip().lower().startswith((b"<!doctype", b"<html")):
            cause = "it is a web page, so download it again from the file's own link"
        else:
            cause = f"it starts with {start[: len(MAGIC)]!r}" if start else "it is empty"
        raise ModelError(f"{path.name} is not a GGUF file: {cause}")
    if len(version := start[4:8]) == 4 and int.from_bytes(version, "little") not in (2, 3):
        if int.from_bytes(version, "big") in (2, 3):
            raise ModelError(f"{path.name} is big-endian; convert it with gguf-convert-endian")
        raise ModelError(
            f"{path.name} has GGUF version {int.from_bytes(version, 'little')}; only 2 and 3 are supported"
        )


class _Reader(GGUFReader):
    """Adds checks of bounds and types, and reads an array in one pass.

    The base class makes numpy arrays for every element, which takes tens of seconds on a large vocabulary.
    """

    def __init__(self, path: Path) -> None:
        self._name = path.name
        self._arrays: dict[int, list[Any]] = {}  # by the offset of the value
        super().__init__(path)

    def value_of(self, field: ReaderField) -> Any:
        if field.types[0] == GGUFValueType.ARRAY:
            return self._arrays[field.offset + sum(part.nbytes for part in field.parts[:3])]
        if field.types[0] == GGUFValueType.FLOAT32:
            return float(str(field.parts[-1][0]))  # the shortest decimal, so that 0.6 is read as 0.6
        return field.contents()

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require(offset + np.dtype(dtype).itemsize * int(count))
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(int(self._get(orig_offs, np.uint32)[0]))
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == GGUFValueType.STRING:
            values, end = self._strings(start, count)
        elif kind == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        else:
            numbers = self._get(start, self.gguf_scalar_to_np[kind], count)
            values, end = numbers.tolist(), start + numbers.nbytes
        self._arrays[orig_offs] = values
        return end - orig_offs, [], [], [GGUFValueType.ARRAY, kind]

    def _strings(self, offset: int, count: int) -> tuple[list[str], int]:
        self._require(offset + _LENGTH.size * count)
        data, strings = self.data.data, []
        for _ in range(count):
            self._require(start := offset + _LENGTH.size)
            self._require(offset := start + _LENGTH.unpack_from(data, offset)[0])
            strings.append(str(data[start:offset], "utf-8"))
        return strings, offset

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        known, end = {each.value: each.name for each in GGMLQuantizationType}, 0
        unsupported: dict[str, str] = {}  # an example of each type
        for field in fields:
            shape, (number,), (offset,) = (part.tolist() for part in field.parts[3:])
            if (kind := known.get(number, f"number {number}")) not in TYPES:
                unsupported.setdefault(kind, field.name)
                continue
            weights, size = GGML_QUANT_SIZES[GGMLQuantizationType(number)]
            end = max(end, int(start_offs) + offset + math.prod(shape) // weights * size)
        if unsupported:
            examples = " and ".join(f"{kind} (such as {name})" for kind, name in unsupported.items())
            raise ModelError(
                f"{self._name} has tensors of type {examples}; the supported types are {', '.join(TYPES)}. "
                "Try the model's Q8_0 or IQ4_NL file"
            )
        if end > len(self.data):
            raise EOFError(f"it has {len(self.data):,} bytes, and its tensors need {end:,}")
        super()._build_tensors(int(start_offs), fields)

    def _require(self, end: int) -> None:
        if end > len(self.data):
            raise EOFError(f"its header goes on past its {len(self.data):,} bytes")
