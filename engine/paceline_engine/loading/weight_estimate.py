"""How much memory a model's weights will take, known before any is fetched."""

from collections.abc import Callable
from functools import partial
from typing import Any

from paceline_engine.backends.base import Backend
from paceline_engine.devices import MemoryBudget
from paceline_engine.errors import ModelError
from paceline_engine.loading.precision import Precision
from paceline_engine.models.projections import Experts, Projection, modules_of, online_format_of
from paceline_engine.parallel.sharding import VocabParallelEmbedding
from paceline_engine.quant.weight import QuantFormat


def weight_bytes(
    skeleton: Any,
    stored_bits: float,
    online_format: QuantFormat | None,
    *,
    quantized_bits: Callable[[str], float | None],
    block_bits: Callable[..., float | None],
    on_cpu: bool,
) -> int:
    """Of one rank's share. An embedding that shares the head's weights is counted once."""
    head, total = skeleton.get_output_embeddings(), 0.0
    for name, projection in modules_of(skeleton, Projection):
        bits = block_bits(name) or (
            stored_bits if projection is head else quantized_bits(name) or stored_bits
        )
        total += projection.estimated_bytes(
            online_format and online_format_of(name, projection is head, online_format), bits
        )
    # A CPU keeps the remaining parameters in fp32. They include all embeddings of an unlisted family.
    other_bits = 32 if on_cpu else stored_bits
    total += sum(parameter.numel() for parameter in skeleton.parameters()) * other_bits / 8
    tied = getattr(skeleton.config.get_text_config(), "tie_word_embeddings", False)
    for name, table in modules_of(skeleton, VocabParallelEmbedding):
        table_bits = block_bits(name, is_table=True)
        if (
            online_format
            or table_bits != block_bits(name)
            or not (tied and isinstance(head, Projection))
            or table is not skeleton.get_input_embeddings()
        ):
            total += table.rows.shape.numel() * (table_bits or stored_bits) / 8
    return int(total)


def check_fit(skeleton: Any, precision: Precision, memory: MemoryBudget, backend: Backend) -> None:
    on_cpu = backend.device.type == "cpu"
    widened = on_cpu and not backend.has_kernels  # torch keeps dense weights in fp32, whatever their type
    stored_bits = 32 if widened else precision.stored_bits
    online_format, free = precision.online_format, memory.free_bytes
    quantized_bits = partial(precision.quantized_bits, float32_scales=on_cpu and backend.has_kernels)
    block_bits = partial(precision.block_bits, keeps_blocks=backend.keeps_blocks)
    estimate = partial(
        weight_bytes, skeleton, quantized_bits=quantized_bits, block_bits=block_bits, on_cpu=on_cpu
    )
    needed = estimate(stored_bits, online_format)
    if needed <= free:
        return
    remedies = []
    # --dtype also corrects a config that overstates its files.
    narrowable = stored_bits == 32 and not widened
    if narrowable and (halved := estimate(16, online_format)) <= free:
        remedies.append(f"--dtype bfloat16 ({_gigabytes(halved)})")
    for kind in () if precision.prequantized else ("int8", "int4"):
        if (smaller := estimate(stored_bits, kind)) < free:
            remedies.append(f"--quantization {kind} ({_gigabytes(smaller)})")
    if precision.gguf:
        remedies.append(
            "a smaller GGUF file" if backend.keeps_blocks else "a file of Q4_0 tensors, which are not widened"
        )
    if memory.flag:
        remedies.append(f"a higher {memory.flag} (for the draft under `up`, its --draft- form)")
    remedies.append(f"-tp or -pp over at least {-(-needed // max(free, 1))} times as many {memory.holders}")
    raise ModelError(
        f"its weights need about {_gigabytes(needed)} in this process, which can have {_gigabytes(free)}; "
        f"try {', or '.join(remedies)}"
    )


def expert_share(model: Any) -> tuple[float, float]:
    """The fraction of the linear weights that is in experts, and the fraction of those that a token uses."""
    sets = [experts for _, experts in modules_of(model, Experts)]
    config = model.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    if not sets or not chosen:
        return 0.0, 1.0
    return sum(map(_size, sets)) / _size(model), chosen / len(sets[0].mlps)


def _size(module: Any) -> int:
    return sum(projection.outputs * projection.inputs for _, projection in modules_of(module, Projection))


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB"
