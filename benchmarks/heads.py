"""What an MTP head's steps cost against their bytes, with random weights in Qwen3.5-2B's shape."""

import json
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import click
import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from benchmarks import workloads
from benchmarks.families import SHAPES, save_random
from benchmarks.machine import Machine
from benchmarks.steps import seconds
from benchmarks.tables import header, row, spread
from paceline_engine.batch import Span
from paceline_engine.cache.pages import pages_for
from paceline_engine.drafting.calibration import CLASSES
from paceline_engine.drafting.growth import Limits
from paceline_engine.drafting.head_trees import Job, grow_trees
from paceline_engine.head_runner import Context
from paceline_engine.host_limits import usable_cores
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.loader import load_runner
from paceline_engine.models.heads.outputs import PART_ROWS
from paceline_engine.quant.weight import GROUP_SIZES
from paceline_engine.runner import Runner
from paceline_engine.sampling.processors import LogitsProcessors, Penalties
from paceline_engine.sampling.sampler import Sampling
from paceline_engine.settings import EngineSettings, HeadSettings

_SHAPE = SHAPES["Qwen3.5-2B"] | {"mtp_num_hidden_layers": 1}
_TOKENIZER = "HuggingFaceTB/SmolLM3-3B"
_FULL_ATTENTION = "model.layers.3."
_CONTEXT, _PREFILL, _ACCEPTED, _DEPTH = 64, 256, 3, 3


def save_with_head(folder: Path) -> int:
    """Returns the head's number of weights. The tokenizer has a token for every row of the embedding."""
    save_random(_SHAPE, folder)
    width, target = _SHAPE["hidden_size"], folder / "model.safetensors"
    with safe_open(target, "pt") as file:
        names = list(file.keys())
        layer = (name for name in names if name.startswith(_FULL_ATTENTION))
        head = {name.replace(_FULL_ATTENTION, "mtp.layers.0."): file.get_tensor(name) for name in layer}
    head["mtp.fc.weight"] = (torch.randn(width, 2 * width) * 0.02).bfloat16()
    for norm in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
        head[f"mtp.{norm}.weight"] = torch.zeros(width).bfloat16()
    save_file(head, folder / "mtp.safetensors")
    files = dict.fromkeys(names, target.name) | dict.fromkeys(head, "mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    words = Tokenizer(models.WordLevel({str(token): token for token in range(_SHAPE["vocab_size"])}, "0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)  # type: ignore[no-untyped-call]
    return sum(each.numel() for each in head.values())


def target_step(runner: Runner, start: int, rows: int) -> tuple[float, Context]:
    tokens, pages = list(range(100, 100 + rows)), range(pages_for(start + rows))
    taken = seconds(lambda: runner.run([Span(tokens, start, pages)]))
    return taken, Context(start, runner.tapped(), tokens, pages)


def measure(folder: str, head_weights: int, quantization: str, machine: Machine, repeats: int) -> None:
    settings = EngineSettings(device="cpu", max_num_seqs=1, max_model_len=1024)
    head_settings = HeadSettings(mtp="on", quantization="auto" if quantization == "int8" else "none")
    runner = load_runner(Checkpoint(folder, settings), settings, head=head_settings)
    head = runner.head
    assert head
    limits = Limits(max_depth=_DEPTH, max_nodes=8, max_children=1, calibration=[1.0] * CLASSES)
    sizes = [head.vocabulary_sizes[index] for index in (0, 1, 2, -1)]
    each_bytes = 1 + 4 / GROUP_SIZES["int8"] if quantization == "int8" else 2  # with the scales
    bytes_of = {size: (head_weights + size * runner.hidden_size) * each_bytes for size in sizes}
    stored = []
    for _ in range(3):
        taken, context = target_step(runner, 0, _PREFILL)
        stored.append(seconds(lambda: head.store([context])) / taken)  # noqa: B023

    found: dict[tuple[int, str], list[float]] = defaultdict(list)
    for size in sizes * repeats:
        # A round as it is served: the target's step has pushed the head out of the processor's caches.
        bandwidth, (plain, _) = machine.bandwidth(), target_step(runner, _CONTEXT, 1)
        context = target_step(runner, _CONTEXT, _ACCEPTED)[1]
        job = Job(context, limits, Sampling(0.7), LogitsProcessors(Penalties(), (), ()))
        steps = [timing.seconds for timing in grow_trees(head, [job], 1, size)[1]]
        step, weights = float(np.mean(steps)), bytes_of[size]
        found[size, "ms"].append(step * 1e3)
        found[size, "share"].append(step / plain)
        found[size, "target"].append(step / (plain * weights / runner.weight_bytes))
        found[size, "first"].append(steps[0] / (plain * weights / runner.weight_bytes))
        found[size, "probe"].append(step / (weights / bandwidth))
    for size in sizes:
        row(
            quantization,
            f"{size:,}",
            f"{bytes_of[size] / 1e6:.0f}",
            f"{np.median(found[size, 'ms']):.1f}",
            f"{np.median(found[size, 'share']):.1%}",
            *(spread(found[size, name], ".2f") for name in ("target", "first", "probe")),
            f"{np.median(stored):.1%}",
        )


def english_reach(questions: Path) -> None:
    """What a cut vocabulary loses. SmolLM3's tokenizer stands in for Qwen3.5's, which is twice as large."""
    tokenizer = AutoTokenizer.from_pretrained(_TOKENIZER)
    prompts = workloads.tasks(questions, 40, 0, ("conversation", "summarization", "qa", "rag"))
    ids = np.array([token for _, text in workloads.in_turns(prompts) for token in tokenizer.encode(text)])
    header("Vocabulary", f"Of {len(ids):,} English tokens, beyond it")
    for size in range(PART_ROWS, len(tokenizer), PART_ROWS):
        row(f"{size:,}", f"{np.mean(ids >= size):.1%}")


@click.command(help=__doc__)
@click.option(
    "--questions",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Spec-Bench's question.jsonl, to count the tokens that each vocabulary misses.",
)
@click.option("--repeats", default=20, show_default=True)
def main(questions: Path | None, repeats: int) -> None:
    if questions:
        english_reach(questions)
    machine = Machine(usable_cores())
    with tempfile.TemporaryDirectory() as folder:
        head_weights = save_with_head(Path(folder))
        os.sync()
        header(
            "Head",
            "Vocabulary",
            "MB a step",
            "ms",
            "Of the target's step",
            "Against its bytes, at the target's rate",
            "A round's first step",
            "At the memory probe's rate",
            "Added to prefill",
        )
        for quantization in "int8", "bf16":
            measure(folder, head_weights, quantization, machine, repeats)


if __name__ == "__main__":
    main()
