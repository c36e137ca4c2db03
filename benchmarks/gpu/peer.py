"""One row in transformers, in bf16, with a static cache and torch.compile, as its `generate` decodes.

The loop of `generate` is left out, in the peer's favour. Jobs compile side by side, and are timed in turn.
"""

import fcntl
import signal
import time
from dataclasses import replace

import numpy as np
import torch
from torch._dynamo.utils import counters
from transformers import StaticCache

from benchmarks.gpu.journal import Journal
from benchmarks.gpu.machine import Machine, Work
from benchmarks.gpu.random_models import in_transformers
from benchmarks.gpu.shapes import Shape
from benchmarks.gpu.sizes import Sizes
from benchmarks.gpu.timing import beside_bandwidth

_WARM_UPS = 3  # to compile, to record the graph, and to replay it
_SPARE_SLOTS = 64  # it attends to its whole cache, so that is hardly longer than the context
_TIMING_SECONDS = 15  # for all the jobs' turns


def run(machine: Machine, journal: Journal, sizes: Sizes, shape: Shape, context: int) -> None:
    started = time.monotonic()
    with (journal.folder / "device").open("a") as lock, torch.no_grad():
        fcntl.flock(lock, fcntl.LOCK_SH)
        # The alarm ends a job that compiles for too long, which would keep the others from their turns.
        signal.alarm(max(1, int(journal.seconds_left) - _TIMING_SECONDS))
        step = _compiled_step(machine, replace(shape, quantization=None), context)
        for _ in range(_WARM_UPS):
            step()
        signal.alarm(0)
        ready = time.monotonic() - started
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
        taken, bandwidth = beside_bandwidth(machine, {"one": step}, sizes.repeats, journal, share=0.15)
    skipped = bool(counters["inductor"]["cudagraph_skips"])
    median = np.median(taken["one"])
    text = f"{median * 1e3:.2f} ms, beside {bandwidth / 1e9:.0f} GB/s; compiled in {ready:.0f} s"
    text += "; torch skipped its CUDA graphs" if skipped else ""
    journal.write("measured", text, of=("peer", shape.name, context), skipped_graphs=skipped, **taken)


def _compiled_step(machine: Machine, shape: Shape, context: int) -> Work:
    device, dtype = machine.device, torch.bfloat16
    model = in_transformers(shape, device, dtype, experts="batched_mm")  # as `generate` decodes on a GPU
    cache = StaticCache(config=model.config, max_cache_len=context + _SPARE_SLOTS)
    for layer in range(shape.layers):
        keys, values = torch.randn(2, 1, shape.kv_heads, context, shape.head_size, dtype=dtype, device=device)
        cache.update(keys, values, layer)
    token, position = torch.tensor([[0]], device=device), torch.tensor([[context]], device=device)

    def decode(token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        output = model(token, position_ids=position, past_key_values=cache, use_cache=True)
        return output.logits[:, -1:].argmax(dim=-1)

    compiled = torch.compile(decode, dynamic=False, **machine.compile_options)

    def step() -> int:
        torch.compiler.cudagraph_mark_step_begin()
        token.copy_(compiled(token, position))
        position.add_(1)
        return int(token.item())

    return step
