"""What each weight and KV format costs in perplexity, and saves in memory and time."""

from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from benchmarks import workloads
from benchmarks.steps import interleave, spread, step
from benchmarks.tables import header, row
from paceline_cli.commands.up import DEFAULT_TARGET
from paceline_engine.batch import Span
from paceline_engine.cache.pages import PAGE_SIZE, pages_for
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.loader import load_runner
from paceline_engine.runner import Runner
from paceline_engine.settings import EngineSettings

_FORMATS: dict[str, dict[str, Any]] = {
    "as stored": {},
    **{kind: {"quantization": kind} for kind in ("int8", "fp8", "int4", "fp4")},
    "fp8 KV cache": {"kv_cache_dtype": "fp8"},
}
_LENGTH, _CONTEXT = 384, 64


def score(runner: Runner, texts: list[list[int]]) -> tuple[float, torch.Tensor]:
    """The perplexity, and the likeliest token at each place."""
    losses, best = [], []
    for tokens in texts:
        span = Span(tokens[:-1], 0, range(pages_for(len(tokens))), outputs=len(tokens) - 1)
        scores = runner.run([span]).logits
        losses.append(torch.nn.functional.cross_entropy(scores, torch.tensor(tokens[1:]), reduction="none"))
        best.append(scores.argmax(dim=1))
    return float(torch.cat(losses).mean().exp()), torch.cat(best)


@click.command(help=__doc__)
@click.option("--target", default=DEFAULT_TARGET)
@click.option(
    "--questions",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    required=True,
    help="Spec-Bench's question.jsonl, for its news articles.",
)
@click.option("--articles", default=4, show_default=True, help="How many to score; 0 only times the steps.")
@click.option("--repeats", default=15, show_default=True)
def main(target: str, questions: Path, articles: int, repeats: int) -> None:
    checkpoint = Checkpoint(target, EngineSettings())
    runners = {
        name: load_runner(
            checkpoint, EngineSettings(device="cpu", max_model_len=512, max_num_seqs=1, **options)
        )
        for name, options in _FORMATS.items()
    }
    news = workloads.tasks(questions, articles, 0)["summarization"] if articles else []
    texts = [checkpoint.tokenizer.encode(article)[:_LENGTH] for article in news]
    scores = {name: score(runner, texts) for name, runner in runners.items() if texts}
    taken = interleave(
        {
            f"{name} {rows}": partial(step, runner, rows, _CONTEXT)
            for rows in (1, 6)
            for name, runner in runners.items()
        },
        repeats,
    )
    header(
        "Format", "Perplexity", "Same best token", "Weights, GB", "KV, kB a token", "Speed, 1 row", "6 rows"
    )
    for name, runner in runners.items():
        row(
            name,
            f"{scores[name][0]:.2f}" if texts else "",
            f"{(scores[name][1] == scores['as stored'][1]).float().mean():.1%}" if texts else "",
            f"{runner.weight_bytes / 1e9:.2f}",
            f"{runner.pool.page_bytes / PAGE_SIZE / 1e3:.0f}",
            *(
                spread(np.divide(taken[f"as stored {rows}"], taken[f"{name} {rows}"]), ".2f")
                for rows in (1, 6)
            ),
        )


if __name__ == "__main__":
    main()
