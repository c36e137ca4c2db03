"""The models' shapes, and the bytes that a step of each has to read."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

# Bits for each weight as online quantisation stores it, with its group's scale and zero.
_BITS = {None: 16, "fp4": 4 + 16 / 64, "int4": 4 + 24 / 64, "int8": 8 + 32 / 128}
_LLAMA_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@dataclass(frozen=True)
class Shape:
    name: str
    model_type: str
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    vocabulary: int  # rows of the embedding
    tokens: int | None = None  # if fewer, and the other rows are padding
    tied: bool = False
    experts: int = 1
    top_k: int = 1
    quantization: Literal["fp4", "int4"] | None = None
    rope: dict[str, Any] = field(default_factory=lambda: {"rope_type": "default", "rope_theta": 1e6})

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    def kv_bytes(self, tokens: int) -> int:
        return tokens * self.layers * 2 * self.kv_heads * self.head_size * 2

    def step_bytes(self, context: int) -> float:
        """For one row: its KV, and the weights without the embedding table and the experts not chosen."""
        return self._matrix_bytes(self.top_k) + self.kv_bytes(context)

    @property
    def weight_bytes(self) -> float:
        shares_table = self.tied and not self.quantization
        return self._matrix_bytes(self.experts) + (0 if shares_table else 2 * self.vocabulary * self.hidden)

    def _matrix_bytes(self, experts: int) -> float:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        layers = self.layers * (attention + experts * 3 * self.mlp) * _BITS[self.quantization]
        head = self.vocabulary * _BITS["int8" if self.quantization else None]
        return self.hidden * (layers + head) / 8

    def tiny(self) -> "Shape":
        """The same architecture and precision, small enough for Triton's interpreter."""
        sizes = {"layers": 1, "hidden": 64, "mlp": 64, "heads": 2, "kv_heads": 1, "vocabulary": 128}
        return replace(self, name=f"tiny {self.name}", **sizes, tokens=120, experts=min(self.experts, 3))


LLAMA_8B = Shape("Llama 3.1 8B", "llama", 32, 4096, 14336, 32, 8, 128256, rope=_LLAMA_ROPE)
LLAMA_1B = Shape(
    "Llama 3.2 1B", "llama", 16, 2048, 8192, 32, 8, 128256, tied=True, rope=_LLAMA_ROPE | {"factor": 32.0}
)
QWEN_14B = Shape("Qwen2.5 14B", "qwen2", 48, 5120, 13824, 40, 8, 152064, 151665, quantization="fp4")
QWEN_05B = Shape("Qwen2.5 0.5B", "qwen2", 24, 896, 4864, 14, 2, 151936, 151665, tied=True)
MIXTRAL = Shape(
    "Mixtral 8x7B", "mixtral", 32, 4096, 14336, 32, 8, 32000, experts=8, top_k=2, quantization="int4"
)

# A target, and then its draft if it has one.
FAMILIES = {"llama": (LLAMA_8B, LLAMA_1B), "qwen": (QWEN_14B, QWEN_05B), "mixtral": (MIXTRAL,)}
