"""Step costs of the GPU path, on models with random weights, so that nothing is downloaded."""

import tempfile
from functools import partial

import click
import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from benchmarks.steps import interleave, seconds, spread
from benchmarks.tables import header, row
from paceline_engine.batch import Span
from paceline_engine.cache.pages import pages_for
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.loader import load_runner
from paceline_engine.runner import Runner
from paceline_engine.settings import EngineSettings

# Width, MLP width, layers, heads and KV heads, as in Llama 3 and SmolLM2.
_SHAPES = {"8b": (4096, 14336, 32, 32, 8), "1.7b": (2048, 8192, 24, 32, 32), "135m": (576, 1536, 30, 9, 3)}
_VOCABULARY, _CONTEXT = 49152, 512
_STEPS = ((1, 1), (1, 8), (1, 32), (16, 1), (16, 8))  # sequences, and rows of each


def random_runner(shape: str, settings: EngineSettings) -> Runner:
    names = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
    )
    config = LlamaConfig(vocab_size=_VOCABULARY, **dict(zip(names, _SHAPES[shape], strict=True)))
    words = Tokenizer(models.WordLevel({str(index): index for index in range(_VOCABULARY)}, "0"))
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        return load_runner(Checkpoint(folder, settings), settings)


def step(runner: Runner, sequences: int, rows: int) -> float:
    """Includes bringing the logits to the host, which waits for the device."""
    pages, tree = pages_for(_CONTEXT + rows), [node // 2 - 1 for node in range(rows - 1)]
    spans = [
        Span(range(rows), _CONTEXT, range(index * pages, (index + 1) * pages), tree, rows)
        for index in range(sequences)
    ]
    return seconds(lambda: runner.run(spans).logits.cpu())


@click.command(help=__doc__)
@click.option("--device", default="cuda", show_default=True)
@click.option("--target", type=click.Choice(list(_SHAPES)), default="1.7b", show_default=True)
@click.option("--repeats", default=30, show_default=True)
def main(device: str, target: str, repeats: int) -> None:
    settings = EngineSettings(
        device=device, max_num_seqs=16, max_model_len=1024, kv_cache_memory_bytes=2 << 30
    )
    large, small = random_runner(target, settings), random_runner("135m", settings)
    measures = {f"target, {count} x {rows}": partial(step, large, count, rows) for count, rows in _STEPS}
    measures["draft, 1 x 1"] = partial(step, small, 1, 1)
    interleave(measures, 1)
    taken = interleave(measures, repeats)
    print(large.backend.description)
    header("Step: sequences x rows", "ms", "Against the target's 1 x 1")
    for name, values in taken.items():
        row(name, f"{np.median(values) * 1e3:.1f}", spread(np.divide(values, taken["target, 1 x 1"]), ".2f"))


if __name__ == "__main__":
    main()
