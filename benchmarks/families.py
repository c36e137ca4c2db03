"""Decoding and the prefix cache on recent families, with random weights in their published shapes."""

import asyncio
import gc
import os
import tempfile
import time
import uuid
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import workloads
from benchmarks.machine import Machine
from benchmarks.processes import services
from benchmarks.steps import interleave, seconds
from benchmarks.tables import header, row, spread
from paceline.v1 import generation_pb2 as pb
from paceline_cli.commands.up import DEFAULT_TARGET
from paceline_engine.batch import Span
from paceline_engine.cache.allocator import CacheAllocator
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.loader import load_runner
from paceline_engine.settings import EngineSettings
from paceline_engine.tree import ROOT

SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3.5-2B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "max_position_embeddings": 262144,
    },
    "Gemma-4-E2B": {
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
}
_TREE, _ACCEPTED = (ROOT, ROOT, 0, 2, 2), (0, 2)  # with the last token, six rows
_CONTEXT = 64


def save_random(shape: dict[str, Any], folder: Path) -> int:
    """In bf16, with the default target's tokenizer. Returns the bytes of tables that are only looked up."""
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_TARGET)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config = AutoConfig.for_model(**shape, **ids, tie_word_embeddings=True, dtype="bfloat16")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    noise = (torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()
    tensors = {
        name: noise.repeat(-(-each.numel() // len(noise)))[: each.numel()].view(each.shape) + (each.ndim == 1)
        for name, each in model.state_dict().items()
        if name != "lm_head.weight"
    }
    save_file(tensors, folder / "model.safetensors")
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    tables = sum(each.weight.numel() for each in model.modules() if isinstance(each, torch.nn.Embedding))
    return 2 * (tables - model.get_input_embeddings().weight.numel())  # that one is the output head too


class Decoding:
    """One sequence's steps, which replay accepted nodes and save states as a verifier's do."""

    def __init__(self, name: str) -> None:
        settings = EngineSettings(device="cpu", max_num_seqs=1, max_model_len=4096)
        self.runner = load_runner(Checkpoint(name, settings), settings)
        self._allocator = CacheAllocator(self.runner.pool)
        self._table, self._tokens = self._allocator.table("", _CONTEXT), list(range(100, 100 + _CONTEXT))
        self.step()

    def step(self, parents: tuple[int, ...] = ()) -> float:
        table, tokens, path = self._table, self._tokens, _ACCEPTED if parents else ()
        table.reserve(len(tokens) + len(parents))
        state = table.plan_step(table.cached, len(tokens), len(parents))
        rows = [*tokens[table.cached :], *range(len(parents))]
        span = Span(rows, table.cached, table.pages, parents, 1 + len(parents), state, table.sliding_pages)
        taken = seconds(lambda: self.runner.run([span], self._allocator.moves))
        table.fill(tokens, len(tokens))
        tokens += *path, 100
        table.commit(tokens, path)
        return taken


def decoding(models: dict[str, Decoding], machine: Machine, looked_up: int, repeats: int) -> list[str]:
    measures = {"bandwidth": machine.bandwidth}
    for name, model in models.items():
        measures |= {f"{name} row": model.step, f"{name} tree": partial(model.step, _TREE)}
    taken = {name: np.array(values) for name, values in interleave(measures, repeats).items()}
    own, default = (taken[f"{name} tree"] / taken[f"{name} row"] for name in models)
    default_bytes = models["default"].runner.weight_bytes
    weights = models["own"].runner.weight_bytes - looked_up
    return [
        f"{weights / 1e9:.2f}",
        f"{np.median(taken['bandwidth']) / 1e9:.1f}",
        f"{np.median(taken['own row']) * 1e3:.0f}",
        spread(weights / taken["own row"] / taken["bandwidth"], ".0%"),
        f"{np.median(default_bytes / taken['default row'] / taken['bandwidth']):.0%}",
        f"{np.median(own):.2f}",
        f"{np.median(default):.2f}",
        spread(own / default, ".2f"),
    ]


async def second_turn(folder: Path) -> str:
    """Through the services. The first answer is made up, so only the first prompt is cached."""
    salt, history = uuid.uuid4().hex, f"{workloads.long_text(660)}\n\nDescribe these entries."
    async with services() as fleet:
        stub = await fleet.gateway([fleet.verifier("target", str(folder), [])])

        async def ask(*turns: str, salt: str) -> tuple[pb.Usage, float]:
            request = workloads.request("target", *turns, max_tokens=1, salt=salt).SerializeToString()
            start = time.perf_counter()
            reply = await stub.Generate(pb.GenerateRequest.FromString(request))
            return reply.usage, time.perf_counter() - start

        await ask(history, salt=salt)
        turns = history, "They are entries of a log, and each has a number.", "Which entry is the longest?"
        (usage, warm), (_, cold) = await ask(*turns, salt=salt), await ask(*turns, salt=uuid.uuid4().hex)
    cached = f"{usage.cached_tokens:,} of {usage.prompt_tokens:,} tokens cached"
    return f"{cold / warm:.1f}x: {warm:.2f} s against {cold:.1f} s, with {cached}"


@click.command(help=__doc__)
@click.option("--shape", "shapes", type=click.Choice(list(SHAPES)), multiple=True, default=list(SHAPES))
@click.option("--repeats", default=20, show_default=True)
def main(shapes: list[str], repeats: int) -> None:
    # These come first: memory that is taken after gigabytes of files have been cached can be slower.
    rows, default = [], Decoding(DEFAULT_TARGET)
    machine = Machine(default.runner.backend.threads)
    for name in shapes:
        with tempfile.TemporaryDirectory() as folder:
            looked_up = save_random(SHAPES[name], Path(folder))
            os.sync()
            cells = decoding({"own": Decoding(folder), "default": default}, machine, looked_up, repeats)
            gc.collect()
            rows.append([name, *cells, asyncio.run(second_turn(Path(folder)))])
    tree = "Six-row tree, in rows", "The default target's", "Their ratio"
    header(
        "Shape",
        "GB a step",
        "Memory, GB/s",
        "One row, ms",
        "Of memory bandwidth",
        "The default target's",
        *tree,
        "Second turn against cold",
    )
    for cells in rows:
        row(*cells)


if __name__ == "__main__":
    main()
