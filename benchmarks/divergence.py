"""How far each engine's next-token distribution is from the model's in fp32, on the same text."""

import gc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import workloads
from benchmarks.peers.hugging_face import widening_linear
from benchmarks.tables import header, row
from paceline_cli.commands.up import DEFAULT_TARGET
from paceline_engine.batch import Span
from paceline_engine.cache.pages import pages_for
from paceline_engine.host_limits import usable_cores
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.loader import load_runner
from paceline_engine.settings import EngineSettings

_LENGTH = 384
_SCORED = slice(_LENGTH // 4, None)  # the first tokens have too little context to be typical

Scorer = Callable[[list[int]], torch.Tensor]  # the logits after each token


def transformers(name: str, dtype: torch.dtype, **options: Any) -> Scorer:
    """A 16-bit product is computed in fp32 and then rounded, as torch's own kernels do, only more slowly."""
    torch.set_num_threads(usable_cores())
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **options)

    def score(tokens: list[int]) -> torch.Tensor:
        with torch.inference_mode(), patch.object(torch.nn.Linear, "forward", widening_linear):
            return model(torch.tensor([tokens]), use_cache=False).logits[0].float()

    return score


def paceline(name: str, **options: Any) -> Scorer:
    settings = EngineSettings(device="cpu", max_model_len=512, max_num_seqs=1, **options)
    runner = load_runner(Checkpoint(name, settings), settings)
    pages = range(pages_for(_LENGTH))
    return lambda tokens: runner.run([Span(tokens, 0, pages, outputs=len(tokens))]).logits


def llama(file: Path) -> Scorer:
    from benchmarks.peers.llama import Model

    model = Model(file, usable_cores(), flash=False)  # its flash attention sums in fp16

    def score(tokens: list[int]) -> torch.Tensor:
        model.keep(0)
        return torch.tensor(model.run(tokens, len(tokens)))

    return score


def logprobs(load: Callable[[], Scorer], texts: list[list[int]]) -> torch.Tensor:
    gc.collect()  # the model before
    score = load()
    return torch.cat([score(tokens)[_SCORED].log_softmax(1) for tokens in texts])


def divergence(exact: torch.Tensor, found: torch.Tensor) -> str:
    """The mean KL divergence in thousandths of a nat, and its standard error."""
    each = 1e3 * (exact.exp() * (exact - found)).sum(1, dtype=torch.float64).numpy()
    return f"{each.mean():.3f} ± {each.std() / np.sqrt(len(each)):.3f}"


@click.command(help=__doc__)
@click.option("--target", default=DEFAULT_TARGET, help="A model with bf16 weights.")
@click.option(
    "--questions",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    required=True,
    help="Spec-Bench's question.jsonl, for its news articles.",
)
@click.option("--articles", default=4, show_default=True)
@click.option("--quantization", "kinds", multiple=True, help="Also round the weights on load to this.")
@click.option(
    "--gguf",
    "files",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    help="Also compare with llama.cpp on this file of the target.",
)
def main(
    target: str, questions: Path, articles: int, kinds: tuple[str, ...], files: tuple[Path, ...]
) -> None:
    tokenizer = AutoTokenizer.from_pretrained(target)
    news = workloads.tasks(questions, articles, 0)["summarization"]
    texts = [tokenizer.encode(article)[:_LENGTH] for article in news]
    model = logprobs(partial(transformers, target, torch.float32), texts)
    header(
        "Weights", "Engine", "KL from the fp32 model", "Same best token", "KL from these weights, unrounded"
    )

    def compare(weights: str, ours: Callable[..., Scorer], **others: Callable[[], Scorer]) -> None:
        wide = logprobs(partial(ours, activation_dtype="float32"), texts)
        found = {"Paceline, float32 activations": wide, "Paceline": logprobs(ours, texts)}
        for name, each in (found | {name: logprobs(load, texts) for name, load in others.items()}).items():
            same = (each.argmax(1) == model.argmax(1)).float().mean()
            row(
                weights,
                name,
                divergence(model, each),
                f"{same:.1%}",
                "" if each is wide else divergence(wide, each),
            )

    compare("bf16", partial(paceline, target), transformers=partial(transformers, target, torch.bfloat16))
    for kind in kinds:
        compare(kind, partial(paceline, target, quantization=kind))
    for file in files:
        compare(
            file.stem, partial(paceline, str(file), tokenizer=target), **{"llama.cpp": partial(llama, file)}
        )


if __name__ == "__main__":
    main()
