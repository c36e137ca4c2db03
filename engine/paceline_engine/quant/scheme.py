"""What every format provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch

from paceline_engine.quant.weight import BITS, QuantFormat, QuantizedWeight


@dataclass(frozen=True)
class Scheme(ABC):
    """How a checkpoint stores its quantised matrices. `prefix` is a module's name in the files."""

    name: ClassVar[str]
    kind: QuantFormat  # of most matrices: a tool can give some layers another

    @property
    def bits(self) -> int:
        return BITS[self.kind]

    @abstractmethod
    def holds(self, tensors: Mapping[str, torch.Tensor], prefix: str) -> bool:
        """False for a module that the tool left alone. The files decide, not the config's lists."""

    @abstractmethod
    def read(
        self, tensors: Mapping[str, torch.Tensor], prefix: str, outputs: int, inputs: int
    ) -> QuantizedWeight:
        """The result may share memory with `tensors`. Raises ModelError, naming the tensor at fault."""
