"""What a step costs against its rows and its context, beside what the machine can do."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import click
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.machine import Machine
from benchmarks.tables import header, row, spread
from paceline_cli.commands.up import DEFAULT_DRAFT, DEFAULT_TARGET
from paceline_engine import kernels
from paceline_engine.batch import Span
from paceline_engine.cache.pages import PAGE_SIZE, pages_for
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.loader import load_runner
from paceline_engine.runner import Runner
from paceline_engine.sampling.sampler import Sampling, top_tokens
from paceline_engine.settings import EngineSettings

_ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32)
_SHORT = 64
_CONTEXTS = (1024, 4096)
_PREFILL = 512
_DRIFT = 0.1

Samples = dict[str, list[float]]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def step(runner: Runner, rows: int, context: int, outputs: int | None = None) -> float:
    span = Span(range(100, 100 + rows), context, range(pages_for(context + rows)), outputs=outputs or rows)
    return seconds(lambda: runner.run([span]))


def interleave(measures: dict[str, Callable[[], float]], repeats: int) -> Samples:
    samples: Samples = {name: [] for name in measures}
    for _ in range(repeats):
        for name, measure in measures.items():
            samples[name].append(measure())
    return samples


def decoding(
    target: Runner, draft: Runner, weights: int, parameters: int, machine: Machine, repeats: int
) -> None:
    """A step reads `weights` bytes, and multiplies each row by `parameters` numbers."""
    measures = {"arithmetic": machine.arithmetic, "bandwidth": machine.bandwidth}
    measures |= {f"{rows} rows": partial(step, target, rows, _SHORT) for rows in _ROWS}
    # The target's steps have pushed the draft out of the caches, as they do in a round.
    measures["draft"] = lambda: statistics.fmean(step(draft, 1, _SHORT) for _ in range(4))
    measures |= {f"at {context}": partial(step, target, 1, context) for context in (_SHORT, *_CONTEXTS)}
    taken = {name: np.array(values) for name, values in interleave(measures, repeats).items()}
    one, bandwidth, arithmetic = taken["1 rows"], taken["bandwidth"], taken["arithmetic"]

    print(
        f"Memory: {spread(bandwidth / 1e9, '.1f')} GB/s. "
        f"Arithmetic: {spread(arithmetic / 1e9, '.0f')} GFLOP/s."
    )
    for name in ("bandwidth", "arithmetic"):
        early, late = (np.median(half) for half in np.array_split(taken[name], 2))
        if abs(late / early - 1) > _DRIFT:
            print(f"The {name} drifted by {late / early - 1:+.0%} during the run. Repeat it.")
    header("Rows", "ms", "Against 1 row", "Of memory bandwidth", "Of peak arithmetic")
    for rows in _ROWS:
        each = taken[f"{rows} rows"]
        row(
            rows,
            f"{np.median(each) * 1e3:.0f}",
            spread(each / one, ".2f"),
            f"{np.median(weights / each / bandwidth):.0%}",
            f"{np.median(2 * parameters * rows / each / arithmetic):.0%}",
        )
    print(
        f"\nA draft step: {np.median(taken['draft']) * 1e3:.2f} ms, "
        f"{spread(taken['draft'] / one, '.1%')} of 1 row."
    )
    header("Context", "ms", "Against the short context", "Bytes read, against it")
    token_bytes = target.pool.page_bytes / PAGE_SIZE
    for context in _CONTEXTS:
        each, explained = (
            taken[f"at {context}"],
            (weights + context * token_bytes) / (weights + _SHORT * token_bytes),
        )
        row(
            context,
            f"{np.median(each) * 1e3:.0f}",
            f"{spread(each / taken[f'at {_SHORT}'], '.2f')}",
            f"{explained:.2f}",
        )


def prefill(target: Runner, repeats: int) -> None:
    speeds = [_PREFILL / step(target, _PREFILL, 0, outputs=1) for _ in range(repeats)]
    print(f"\nPrefill of {_PREFILL} tokens: {spread(speeds, '.1f')} tokens/s.")


def sampling() -> None:
    logits = np.random.default_rng(0).normal(0, 3, 150_000).astype(np.float32)
    cases = {
        "greedy": Sampling(),
        "temperature 0.7": Sampling(0.7),
        "with top-k 50": Sampling(0.7, top_k=50),
        "with top-p 0.9": Sampling(0.7, top_p=0.9),
        "with both": Sampling(0.7, top_k=50, top_p=0.9),
    }
    header("Sampling from 150,000 logits", "ms")
    for name, how in cases.items():
        times = [seconds(partial(top_tokens, logits, how, position, 4)) for position in range(200)]
        row(name, f"{np.median(times) * 1e3:.2f}")


@click.command(help=__doc__)
@click.option("--target", default=DEFAULT_TARGET, help="A model with 16-bit weights.")
@click.option("--draft", default=DEFAULT_DRAFT)
@click.option("--repeats", default=20, show_default=True)
@click.option("--prefills", default=3, show_default=True, help="Repeats of the prefill.")
@click.option("--variant", type=click.Choice(kernels.native.variants()), help="The instruction set.")
def main(target: str, draft: str, repeats: int, prefills: int, variant: str | None) -> None:
    settings = EngineSettings(device="cpu")
    checkpoint = Checkpoint(target, settings)
    runner, drafter = (
        load_runner(checkpoint, settings),
        load_runner(Checkpoint(draft, settings), settings, draft=True),
    )
    if variant:
        kernels.native.use_variant(variant)
    # Untouched pages would all be the system's one page of zeros, which is always in cache.
    for part in (tensor for layer in runner.pool.layers for tensor in layer.values()):
        part[: pages_for(max(_CONTEXTS) + 1)].normal_()
    config = checkpoint.config
    looked_up = 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).num_parameters() - looked_up
    weights = runner.weight_bytes - 2 * looked_up
    print(f"{variant or runner.backend.description}; a step reads {weights / 1e9:.2f} GB of weights")
    decoding(runner, drafter, weights, parameters, Machine(runner.backend.threads), repeats)
    if prefills:
        prefill(runner, prefills)
    sampling()


if __name__ == "__main__":
    main()
