"""The closing tables: the steps, and each target, met or not."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.gpu.journal import Journal
from benchmarks.gpu.shapes import LLAMA_8B, Shape
from benchmarks.gpu.sizes import TREE_ROWS, Sizes
from benchmarks.tables import header, row, spread

Measured = dict[tuple[str, str, int], dict[str, Any]]  # by what was timed, the model and the context
Family = Sequence[Shape]
# Its name, its limit, the values by context, how to print one, and whether one meets the limit.
Target = tuple[str, str, list[float | None], str, Callable[[float], bool]]


def print_summary(journal: Journal, sizes: Sizes, families: Sequence[Family]) -> None:
    measured = {tuple(entry["of"]): entry for entry in journal.entries("measured")}
    _print_steps(measured, sizes, [shape for family in families for shape in family])
    print("\nMedians, with quartiles for one row. Each step ends with its greedy tokens on the host.")
    print("The peer is transformers with a static cache and torch.compile, in bf16: it has no 4-bit kernels.")
    for note in {entry["note"] for entry in measured.values() if "note" in entry}:
        print(note)
    for kind in "dropped", "failed":
        for entry in journal.entries(kind):
            print(f"{kind.capitalize()}: {entry['job']}: {entry['text']}")
    header("Model", "Target", "Limit", *(f"At {context}" for context in sizes.contexts))
    for family in families:
        for name, limit, values, form, meets in _targets(measured, sizes, family):
            verdicts = (_verdict(value, form, meets, sizes.rehearsal) for value in values)
            row(family[0].name, name, limit, *verdicts)


def _print_steps(measured: Measured, sizes: Sizes, shapes: Sequence[Shape]) -> None:
    columns = (
        "1 row, ms",
        "GB",
        "Bandwidth, GB/s",
        "Of that",
        f"{TREE_ROWS} rows",
        f"{sizes.prefill_rows} prefilled",
    )
    header("Model", "Context", *columns, "Peer's 1 row")
    for shape in shapes:
        for context in sizes.contexts:
            cells, theirs = ["-"] * len(columns), "-"
            if steps := measured.get(("steps", shape.name, context)):
                cells = [
                    spread(np.multiply(steps["one"], 1e3), ".2f"),
                    f"{shape.step_bytes(context) / 1e9:.2f}",
                    f"{steps['bandwidth'] / 1e9:.0f}",
                    f"{_of_bandwidth(shape, context, steps):.0%}",
                    *(f"{np.median(steps[kind]) * 1e3:.2f}" for kind in ("tree", "prefill")),
                ]
            if peer := measured.get(("peer", shape.name, context)):
                theirs = (
                    f"{np.median(peer['one']) * 1e3:.2f}{' without graphs' if peer['skipped_graphs'] else ''}"
                )
            row(f"{shape.name} {shape.quantization or 'bf16'}", context, *cells, theirs)


def _targets(measured: Measured, sizes: Sizes, family: Family) -> Iterator[Target]:
    target = family[0]

    def by_context(value: Callable[..., float], what: str, *shapes: Shape) -> list[float | None]:
        found = ([measured.get((what, each.name, context)) for each in shapes] for context in sizes.contexts)
        return [value(*entries) if all(entries) else None for entries in found]

    least = 0.55 if target.quantization else 0.75
    values = by_context(lambda steps: _of_bandwidth(target, steps["of"][2], steps), "steps", target)
    yield "one row, of bandwidth", f"at least {least:.0%}", values, ".1%", lambda value: value >= least

    values = by_context(lambda steps: _ratio(steps["tree"], steps["one"]), "steps", target)
    name = f"{TREE_ROWS} rows over one{', reading more experts' if target.experts > 1 else ''}"
    yield name, "at most 1.15", values, ".3f", lambda value: value <= 1.15

    if target.name.endswith(LLAMA_8B.name):
        values = by_context(lambda large, small: _ratio(small["one"], large["one"]), "steps", *family)
        yield "the draft's step over the target's", "at most 25%", values, ".1%", lambda value: value <= 0.25
    if len(family) > 1:
        values = by_context(lambda each: 1 - each["inside"] / np.median(each["whole"]), "round", target)
        yield "a round's time outside kernels", "under 15%", values, ".1%", lambda value: value < 0.15


def _of_bandwidth(shape: Shape, context: int, steps: dict[str, Any]) -> float:
    return float(shape.step_bytes(context) / np.median(steps["one"]) / steps["bandwidth"])


def _ratio(times: list[float], others: list[float]) -> float:
    """Of neighbours in the interleaving."""
    return float(np.median(np.divide(times, others)))


def _verdict(value: float | None, form: str, meets: Callable[[float], bool], rehearsal: bool) -> str:
    if value is None:
        return "not measured"
    return f"{value:{form}}: {'met' if meets(value) else 'NOT MET'}{' (meaningless)' if rehearsal else ''}"
