"""Times a target's steps, its draft's, and rounds of the two."""

import time
from functools import partial

import numpy as np

from benchmarks.gpu.batches import GREEDY, prefill, requests_for, tree
from benchmarks.gpu.journal import Journal
from benchmarks.gpu.machine import Machine, Work
from benchmarks.gpu.random_models import fill_cache, load_random
from benchmarks.gpu.rounds import LEFT_OUT, Rounds
from benchmarks.gpu.shapes import Shape
from benchmarks.gpu.sizes import TREE_ROWS, Sizes
from benchmarks.gpu.timing import beside_bandwidth, interleave, seconds
from paceline_engine.runner import Runner


def run(machine: Machine, journal: Journal, sizes: Sizes, *shapes: Shape) -> None:
    loaded: list[tuple[Shape, Runner]] = []
    for shape in shapes:
        with journal.section(f"loading {shape.name}"):
            started = time.monotonic()
            runner = load_random(shape, machine.device, sizes.slots, sizes.prefill_rows)
            fill_cache(runner)
            loaded.append((shape, runner))
            journal.say(
                f"{shape.name} loaded and passed its self-check in {time.monotonic() - started:.0f} s"
            )
    if loaded:
        with journal.section("steps"):
            time_steps(machine, journal, sizes, loaded)
    if len(loaded) == 2:
        with journal.section("rounds"):
            time_rounds(machine, journal, sizes, shapes[0], *(runner for _, runner in loaded))


def time_steps(machine: Machine, journal: Journal, sizes: Sizes, loaded: list[tuple[Shape, Runner]]) -> None:
    """Each is timed from the spans on the host to the greedy tokens on the host."""
    works: dict[tuple[str, int, str], Work] = {}
    for shape, runner in loaded:
        for context in sizes.contexts:
            spans = {"one": tree(1, context), "tree": tree(TREE_ROWS, context)}
            spans["prefill"] = prefill(sizes.prefill_rows, context)
            for kind, span in spans.items():
                works[shape.name, context, kind] = partial(
                    runner.step, [span], requests_for([span], GREEDY), {}
                )
    taken, bandwidth = beside_bandwidth(machine, works, sizes.repeats, journal, share=0.4)
    for shape, _ in loaded:
        for context in sizes.contexts:
            times = {kind: taken[shape.name, context, kind] for kind in ("one", "tree", "prefill")}
            medians = ", ".join(f"{kind} {np.median(each) * 1e3:.2f} ms" for kind, each in times.items())
            text = f"{shape.name} at {context}: {medians}"
            journal.write("measured", text, of=("steps", shape.name, context), bandwidth=bandwidth, **times)


def time_rounds(
    machine: Machine, journal: Journal, sizes: Sizes, shape: Shape, target: Runner, draft: Runner
) -> None:
    """Watching the kernels slows a round down, so the same rounds are first timed, and then watched."""
    new = partial(Rounds, target, draft, depth=sizes.draft_depth)

    def timed(context: int) -> float:
        return seconds(machine, partial(new(context).run, sizes.rounds)) / sizes.rounds

    measures = {context: partial(timed, context) for context in sizes.contexts}
    taken = interleave(measures, sizes.repeats, journal, share=0.4)

    def record(context: int, text: str, inside: float, method: str) -> None:
        note = f"Time inside kernels is from {method}. A round leaves out {LEFT_OUT}."
        fields = {
            "of": ("round", shape.name, context),
            "whole": taken[context],
            "inside": inside,
            "note": note,
        }
        journal.write("measured", f"a round at {context}: {text}", **fields)

    # Events come first. The profiler's result replaces theirs, but not every driver allows profiling.
    by_events = {}
    for context in sizes.contexts:
        rounds = new(context)
        by_events[context] = inside = machine.event_seconds(partial(rounds.run, sizes.rounds)) / sizes.rounds
        steps, rows, tokens = (
            each / sizes.rounds for each in (rounds.draft_steps, rounds.rows, rounds.committed)
        )
        text = (
            f"{np.median(taken[context]) * 1e3:.2f} ms for {steps:.1f} draft steps, {rows:.1f} rows and "
            f"{tokens:.1f} tokens; {inside * 1e3:.2f} ms between CUDA events"
        )
        record(context, text, inside, "CUDA events, which also count the gaps within a step")
    for context in sizes.contexts:
        try:
            inside = machine.profiled_seconds(partial(new(context).run, sizes.rounds)) / sizes.rounds
        except RuntimeError as error:
            journal.write("dropped", f"the profiler, which failed: {error}")
            return
        if inside < by_events[context] / 2:
            journal.write(
                "dropped", f"the profile at {context}, which saw only {inside * 1e3:.2f} ms of kernels"
            )
        else:
            record(context, f"{inside * 1e3:.2f} ms in the profiler's kernels", inside, "the profiler")
