"""How much memory a model's weights will take, known before any is fetched."""

from typing import Any

from paceline_engine.devices import MemoryBudget
from paceline_engine.errors import ModelError
from paceline_engine.loading.precision import Precision
from paceline_engine.models.projections import Experts, Projection, modules_of, online_format_of
from paceline_engine.parallel.sharding import VocabParallelEmbedding
from paceline_engine.quant.weight import QuantFormat


def weight_bytes(
    skeleton: Any, stored_bits: float, quantized_bits: float | None, online_format: QuantFormat | None
) -> int:
    """Of one rank's share. An embedding that shares the head's weights is counted once."""
    head, total = skeleton.get_output_embeddings(), 0.0
    for name, projection in modules_of(skeleton, Projection):
        bits = stored_bits if projection is head else quantized_bits or stored_bits
        total += projection.estimated_bytes(
            online_format and online_format_of(name, projection is head, online_format), bits
        )
    values = sum(parameter.numel() for parameter in skeleton.parameters())
    if online_format or not (
        skeleton.config.get_text_config().tie_word_embeddings and isinstance(head, Projection)
    ):
        values += sum(table.rows.numel() for _, table in modules_of(skeleton, VocabParallelEmbedding))
    return int(total + values * stored_bits / 8)


def check_fit(skeleton: Any, precision: Precision, memory: MemoryBudget, *, widened: bool) -> None:
    """`widened`: dense weights will take 32 bits, whatever their type."""
    stored_bits = 32 if widened else precision.stored_bits
    quantized_bits, online_format, free = precision.quantized_bits, precision.online_format, memory.free_bytes
    needed = weight_bytes(skeleton, stored_bits, quantized_bits, online_format)
    if needed <= free:
        return
    remedies = []
    # --dtype also corrects a config that overstates its files.
    narrowable = stored_bits == 32 and not widened
    if narrowable and (halved := weight_bytes(skeleton, 16, quantized_bits, online_format)) <= free:
        remedies.append(f"--dtype bfloat16 ({_gigabytes(halved)})")
    for kind in () if quantized_bits else ("int8", "int4"):
        if (smaller := weight_bytes(skeleton, stored_bits, None, kind)) < free:
            remedies.append(f"--quantization {kind} ({_gigabytes(smaller)})")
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
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    if not sets or not chosen:
        return 0.0, 1.0
    return sum(map(_size, sets)) / _size(model), chosen / len(sets[0].mlps)


def _size(module: Any) -> int:
    return sum(projection.outputs * projection.inputs for _, projection in modules_of(module, Projection))


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB"
