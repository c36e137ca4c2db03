"""The C kernels. native/paceline.h gives the layouts. A wrong shape, type or index raises ValueError."""

from typing import Any, Literal, NewType

from numpy.typing import NDArray

Matrix = NewType("Matrix", object)
Attention = NewType("Attention", object)
Block = NewType("Block", object)

TILE_ROWS: int

def variants() -> tuple[str, ...]:
    """The instruction sets that this processor can run, fastest first. The first is in use at import."""

def use_variant(name: str, /) -> None: ...
def set_threads(count: int, /) -> int:
    """Resizes the process's thread pool, and returns its size."""

def matrix(
    data: NDArray[Any],
    format: int,
    outputs: int,
    inputs: int,
    bias: NDArray[Any] | None,
    group: int = 128,
    zeros: bool = False,
    order: NDArray[Any] | None = None,
    /,
) -> Matrix:
    """Wraps packed bytes, [panels, bytes a panel], without copying them."""

def attention(
    keys: NDArray[Any],
    values: NDArray[Any],
    heads: int,
    scale: float,
    window: int,
    frequencies: NDArray[Any] | None = None,
    rotary_scale: float = 1.0,
    query_norm: NDArray[Any] | None = None,
    key_norm: NDArray[Any] | None = None,
    epsilon: float = 0.0,
    value_norm: NDArray[Any] | None = None,
    softcap: float = 0.0,
    sinks: NDArray[Any] | None = None,
    kv_source: Literal["own", "keys", "shared"] = "own",
    gated: bool = False,
) -> Attention:
    """With n frequencies, the first 2n dimensions of a head rotate. A window or softcap of 0 means none."""

def block(
    norm: NDArray[Any] | None,
    epsilon: float,
    up: Matrix,
    attention: Attention | None,
    down: Matrix,
    residual: bool,
    /,
) -> Block: ...
def linear(
    weight: Matrix,
    x: NDArray[Any],
    out: NDArray[Any],
    norm: NDArray[Any] | None = None,
    epsilon: float = 0.0,
    /,
) -> None: ...
def attend(layer: Attention, batch: NDArray[Any], qkv: NDArray[Any], out: NDArray[Any], /) -> None: ...
def run_blocks(blocks: tuple[Block, ...], hidden: NDArray[Any], batch: NDArray[Any] | None = None, /) -> None:
    """Updates `hidden` in place. Only attention blocks need the batch."""

def top_tokens(
    logits: NDArray[Any], temperature: float, top_k: int, top_p: float, key: int, position: int, count: int, /
) -> list[tuple[int, float]]: ...
