"""The C kernels. native/paceline.h gives the layouts. A wrong shape, type or index raises ValueError."""

from typing import Any, Literal, NewType

from numpy.typing import NDArray

Matrix = NewType("Matrix", object)
Attention = NewType("Attention", object)
Activation = NewType("Activation", object)
Mixture = NewType("Mixture", object)
Recurrence = NewType("Recurrence", object)
Block = NewType("Block", object)

TILE_ROWS: int

def variants() -> tuple[str, ...]:
    """The instruction sets that this processor can run, fastest first. The first is in use at import."""

def use_variant(name: str, /) -> None: ...
def set_threads(count: int, /) -> int:
    """Resizes the process's thread pool, and returns its size."""

def matrix(
    data: NDArray[Any],
    format: str,
    outputs: int,
    inputs: int,
    bias: NDArray[Any] | None,
    group: int = 128,
    zeros: bool = False,
    order: NDArray[Any] | None = None,
    narrow_inputs: bool = False,
    exceptions: tuple[NDArray[Any], NDArray[Any], NDArray[Any]] | None = None,
) -> Matrix:
    """Wraps packed bytes, [panels, bytes a panel], without copying them. native/formats.h has the layouts.

    `exceptions` are those of "bf12": its high bytes, and the starts and entries of the other weights.
    """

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
    slides: bool = False,
) -> Attention:
    """With n frequencies, the first 2n dimensions of a head rotate. A window or softcap of 0 means none."""

def recurrence(
    kernel: NDArray[Any],
    bias: NDArray[Any],
    by_head: NDArray[Any],
    norm: NDArray[Any] | None,
    epsilon: float,
    key_heads: int,
    delta: bool,
    least_step: float,
    most_step: float,
    history: NDArray[Any],
    matrices: NDArray[Any],
    inputs: NDArray[Any],
    /,
) -> Recurrence:
    """`by_head` has three rows: rates, step biases and skips. The last three arrays are the states."""

def activation(
    function: Literal["silu", "gelu_tanh", "relu_squared", "clamped_silu"],
    multiplier: Literal["up", "none", "layer_input"] = "up",
    input: int = 0,
    alpha: float = 1.0,
    limit: float = ...,
) -> Activation:
    """`input` is the number of a layer input. `alpha` and `limit` are those of "clamped_silu"."""

def mixture(
    router: Matrix,
    experts: tuple[Block, ...],
    top_k: int,
    groups: int = 1,
    top_groups: int = 1,
    score_bias: NDArray[Any] | None = None,
    scales: NDArray[Any] | None = None,
    router_norm: NDArray[Any] | None = None,
    epsilon: float = 0.0,
    shared: bool = False,
    sigmoid: bool = False,
    normalize: bool = False,
) -> Mixture:
    """An expert is an MLP block with no norm or residual. With `shared`, the last one serves every row."""

def block(
    norm: NDArray[Any] | None,
    epsilon: float,
    up: Matrix | tuple[Matrix, ...],
    inner: Attention | Activation | None,
    down: Matrix,
    residual: bool,
    post_norm: NDArray[Any] | None = None,
    scale: float = 1.0,
    /,
) -> Block:
    """`inner` comes between the two products. None means SwiGLU. Attention's `up` may be in parts."""

def recurrent_block(
    norm: NDArray[Any] | None,
    epsilon: float,
    channels: Matrix,
    state_gates: Matrix,
    output_gate: Matrix,
    inner: Recurrence,
    down: Matrix,
    residual: bool,
    post_norm: NDArray[Any] | None = None,
    scale: float = 1.0,
    /,
) -> Block: ...
def moe_block(
    norm: NDArray[Any] | None,
    epsilon: float,
    experts: Mixture,
    residual: bool,
    post_norm: NDArray[Any] | None = None,
    scale: float = 1.0,
    /,
) -> Block: ...
def branch_block(
    first: Block, second: Block, epsilon: float, post_norm: NDArray[Any] | None = None, scale: float = 1.0, /
) -> Block:
    """Two blocks that read the same hidden state, and whose results are summed before `post_norm`."""

def linear(
    weight: Matrix,
    x: NDArray[Any],
    out: NDArray[Any],
    norm: NDArray[Any] | None = None,
    epsilon: float = 0.0,
    softcap: float = 0.0,
    /,
) -> None: ...
def attend(layer: Attention, batch: NDArray[Any], qkv: NDArray[Any], out: NDArray[Any], /) -> None: ...
def recur(
    layer: Recurrence, batch: NDArray[Any], states: NDArray[Any], inputs: NDArray[Any], out: NDArray[Any], /
) -> None: ...
def run_blocks(
    blocks: tuple[Block, ...],
    hidden: NDArray[Any],
    batch: NDArray[Any] | None = None,
    layer_inputs: NDArray[Any] | None = None,
    sliding_pages: NDArray[Any] | None = None,
    states: NDArray[Any] | None = None,
    /,
) -> None:
    """Updates `hidden` in place. Give what the blocks read. `layer_inputs` is [rows, count, size]."""

def add_normalised(
    hidden: NDArray[Any], term: NDArray[Any], norm: NDArray[Any] | None, epsilon: float, scale: float, /
) -> None:
    """hidden = (hidden + norm(term)) * scale, in place."""

def top_tokens(
    logits: NDArray[Any], temperature: float, top_k: int, top_p: float, key: int, position: int, count: int, /
) -> list[tuple[int, float]]: ...
