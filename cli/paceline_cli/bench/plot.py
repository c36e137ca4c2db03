"""Draws a comparison."""

from pathlib import Path

from paceline_cli.bench.comparison import Category, Comparison
from paceline_services.telemetry.logs import printable

SUFFIXES = (".png", ".svg", ".pdf")

_MAX_CATEGORIES = 30
_OFF, _ON = "#a6adb5", "#1f6fb5"


def draw(result: Comparison, title: str, path: Path) -> None:
    # Imported here, because it takes longer than most commands do.
    from matplotlib.figure import Figure

    largest = sorted(result.categories, key=lambda each: -each.prompts)[:_MAX_CATEGORIES]
    shown = [each for each in result.categories if each in largest]
    if len(shown) < len(result.categories):
        title += f"\nThe {len(shown)} largest of {len(result.categories)} categories"
    rows: list[Category | Comparison] = [*shown, result]
    names = [*(printable(each.name)[:40] for each in shown), "all prompts"]
    places = range(len(rows))

    figure = Figure(figsize=(12, 2.0 + 0.42 * len(rows)), dpi=130, layout="constrained")
    figure.suptitle(title, parse_math=False)
    decode, latency, acceptance = figure.subplots(1, 3, sharey=True, width_ratios=(4, 4, 3))
    for axes, label, measure, speedup in (
        (decode, "Decode, tokens/s a request", "decode_tokens_per_second", "decode_speedup"),
        (latency, "End to end, s", "mean_end_to_end_seconds", "end_to_end_speedup"),
    ):
        for mode, shift, colour in (("off", -0.2, _OFF), ("on", 0.2, _ON)):
            values = [getattr(getattr(row, mode), measure) or 0 for row in rows]
            places_of_mode = [place + shift for place in places]
            bars = axes.barh(places_of_mode, values, 0.38, color=colour, label=f"speculation {mode}")
        ratios = [getattr(row, speedup) for row in rows]
        axes.bar_label(bars, ["" if each is None else f"{each:.2f}x" for each in ratios], padding=3)
        axes.set_xlabel(label)
        axes.margins(x=0.16)

    rates = [row.on.acceptance_rate for row in rows]
    bars = acceptance.barh(places, [100 * (rate or 0) for rate in rates], 0.5, color=_ON)
    acceptance.bar_label(bars, ["no drafts" if rate is None else f"{rate:.0%}" for rate in rates], padding=3)
    acceptance.set(xlabel="Drafts accepted, %", xlim=(0, 118), xticks=range(0, 101, 25))

    decode.set_yticks(places, names, parse_math=False)
    decode.get_yticklabels()[-1].set_fontweight("bold")
    decode.set_ylim(len(rows) - 0.4, -0.6)
    for axes in (decode, latency, acceptance):
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*decode.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path)
