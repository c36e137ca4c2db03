"""Who runs against whom. A heat's engines are loaded together; all of them would not fit in memory."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pair:
    form: str  # of Paceline's weights
    peer: str
    at_best: bool = True  # whether the peer may use its best speculation

    @property
    def ours(self) -> str:
        return f"Paceline {self.form}"


# By the bits of the peers' weights. The first form of each also runs without speculation.
HEATS = {
    "16": (Pair("bf16", "llama.cpp F16"), Pair("bf16", "transformers"), Pair("bf16", "PACE", at_best=False)),
    "8": (Pair("int8", "llama.cpp Q8_0"),),
    "4": (
        Pair("Q4_K_M", "llama.cpp Q4_K_M", at_best=False),
        Pair("Q4_K_M", "llama.cpp Q4_K_M"),
        Pair("int4", "llama.cpp Q4_0"),
        Pair("bf16", "llama.cpp Q4_0", at_best=False),
    ),
}

# With both engines held to AVX2.
AVX2_HEATS = {"4": (*HEATS["4"][:2], Pair("bf16", "llama.cpp Q4_K_M", at_best=False))}
