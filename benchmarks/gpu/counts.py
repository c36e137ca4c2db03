"""Counts the launches of the CUDA backend's real step, and the bytes that it moves. Needs no GPU."""

import argparse
import os
from dataclasses import replace
from functools import partial
from unittest.mock import patch

if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported

import torch

from benchmarks.gpu.batches import GREEDY, full_step, prefill, tree, unlike_sequences
from benchmarks.gpu.heads import HEADS, in_and_outside_graph, rehearsed_head
from benchmarks.gpu.launches import Launch, launches_of
from benchmarks.gpu.meta import unchecked_runner
from benchmarks.gpu.random_models import fill_cache
from benchmarks.gpu.shapes import LLAMA_8B, MIXTRAL, QWEN_14B, Shape
from benchmarks.gpu.traffic import TrafficMeter
from benchmarks.tables import header, row
from paceline_engine.backends.cuda.kernels import hardware
from paceline_engine.cache.pages import pages_for

BATCHES = {
    "one row": [tree(1, 1024)],
    "a 16-row tree": [tree(16, 1024)],
    "64 unlike sequences": unlike_sequences(64),
    "a 512-row prefill": [prefill(512, 1024)],
}
CONTEXTS, ROWS = (1024, 32768), (1, 16)
RTX_3090 = hardware.Gpu(capability=86, multiprocessors=82)
_HEAD_SLICES = 12  # a slice still fills the GPU, so that its inputs are not split, like the whole head's


def launches_by_batch(shape: Shape) -> dict[str, list[Launch]]:
    runner = unchecked_runner(shape, pages=4096)
    return {name: launches_of(partial(full_step, runner, spans)) for name, spans in BATCHES.items()}


def argument_bytes(shape: Shape, context: int) -> dict[int, int]:
    """By rows, the sizes of all the launches' arguments. The pool has only the pages that the step needs."""
    with patch.object(hardware, "stand_in", RTX_3090):
        runner = unchecked_runner(shape, pages_for(context + max(ROWS)))
        steps = {
            rows: launches_of(partial(full_step, runner, [tree(rows, context)], GREEDY)) for rows in ROWS
        }
    return {rows: sum(each.argument_bytes for each in launches) for rows, launches in steps.items()}


def print_launches() -> None:
    print("Launches, with a step's upload, a KV move, the head, top-p sampling and the download.")
    print("cuBLAS may add a split-K reduction to each of its calls; the last column assumes that it does.")
    header("Model", "Batch", "Step", "cuBLAS calls", "Each layer", "Step / layers", "With split-K")
    for shape in LLAMA_8B, QWEN_14B, MIXTRAL:
        shallow = launches_by_batch(replace(shape, layers=1))
        for name, launches in launches_by_batch(shape).items():
            count, cublas = len(launches), sum(each.cublas for each in launches)
            each_layer = (count - len(shallow[name])) / (shape.layers - 1)
            averages = (f"{total / shape.layers:.2f}" for total in (count, count + cublas))
            row(shape.name, name, count, cublas, f"{each_layer:g}", *averages)


def print_head_launches() -> None:
    print(
        "\nLaunches of a draft head's steps for one sequence, with the whole vocabulary and top-p sampling."
    )
    header("Head", "In its graph", "Outside it, a round's first step", "Outside it, a later step")
    for name in HEADS:
        head, _ = rehearsed_head(name)
        inside, outside = in_and_outside_graph(head, head.vocabulary_sizes[-1])
        row(name, inside, *outside)


def print_argument_bytes(shape: Shape) -> None:
    print(f"\n{shape.name} {shape.quantization} on an RTX 3090's grid: the sizes of all launches' arguments.")
    header("Context", "Rows", "Weights and KV, GB", "Arguments")
    for context in CONTEXTS:
        needed = shape.step_bytes(context)
        for rows, size in argument_bytes(shape, context).items():
            row(context, rows, f"{needed / 1e9:.2f}", f"{size / needed:.3f}x")


def print_traffic(shape: Shape) -> None:
    print(f"\nLoads and stores of one real-size layer, times {shape.layers}, and of the head and the sampler")
    print(f"on 1/{_HEAD_SLICES} of the vocabulary, times {_HEAD_SLICES}. Memory must deliver each launch's")
    print("distinct bytes. The other requests repeat those, and reach memory only if they miss the caches.")
    header("Context", "Rows", "Weights and KV, GB", "Distinct", "Requested")
    part = replace(shape, layers=1, vocabulary=shape.vocabulary // _HEAD_SLICES, tokens=None)
    with patch.object(hardware, "stand_in", RTX_3090):
        meter = TrafficMeter()
        runner = unchecked_runner(part, pages_for(max(CONTEXTS) + max(ROWS)), torch.device("cpu"))
        fill_cache(runner)
        for rows in ROWS:
            for context in CONTEXTS:
                found = meter.measure(partial(full_step, runner, [tree(rows, context)], GREEDY))
                head = max(index for index, each in enumerate(found) if each.name == "_product")
                scaled = [
                    (shape.layers if at < head else _HEAD_SLICES, each) for at, each in enumerate(found)
                ]
                needed = shape.step_bytes(context)
                distinct = sum(times * each.distinct for times, each in scaled) / needed
                requested = sum(times * each.requested for times, each in scaled) / needed
                row(context, rows, f"{needed / 1e9:.2f}", f"{distinct:.3f}x", f"{requested:.3f}x")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.counts", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="skip the interpreter, which takes minutes")
    quick = parser.parse_args().quick
    print_launches()
    print_head_launches()
    print_argument_bytes(QWEN_14B)
    if not quick:
        print_traffic(QWEN_14B)


if __name__ == "__main__":
    main()
