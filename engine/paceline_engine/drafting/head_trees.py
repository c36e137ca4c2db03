"""Grows a batch of trees with a draft head."""

import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from paceline_engine.batch import Span, StepOutput
from paceline_engine.devices import exiting_if_lost
from paceline_engine.drafting.goals import Goal
from paceline_engine.drafting.growth import Limits, Node
from paceline_engine.drafting.head_rounds import Nodes, new_round
from paceline_engine.head_runner import Context, HeadRunner
from paceline_engine.sampling.processors import LogitsProcessors
from paceline_engine.sampling.sampler import Sampling
from paceline_engine.sampling.samples import SampleRequest
from paceline_engine.tree import Tree


@dataclass(frozen=True)
class Job:
    context: Context
    limits: Limits
    sampling: Sampling
    # Under a grammar only the first guess is masked. More masks would be work for the request's own grammar
    # worker, which could then pass its limits on a path that the target never takes.
    processors: LogitsProcessors


@dataclass(frozen=True)
class Timing:
    """Of one step."""

    spans: list[Span]  # a row for each node
    seconds: float


def grow_trees(
    runner: HeadRunner, jobs: Sequence[Job], width: int, vocabulary: int
) -> tuple[list[Tree], list[Timing]]:
    """`width` of a sequence's leaves cost no more to run than one."""
    roots, timings = [Node(0) for _ in jobs], list[Timing]()
    nodes: Nodes = {index: [root] for index, root in enumerate(roots)}
    with exiting_if_lost(runner.backend.device):
        start, round_ = time.perf_counter(), new_round(runner, [job.context for job in jobs], vocabulary)
        logits = round_.start(roots)
        goals = [
            Goal(replace(job.limits, max_depth=min(job.limits.max_depth, round_.most_depth))) for job in jobs
        ]
        room = [round_.most_run] * len(jobs)
        while True:
            _branch(runner, jobs, goals, nodes, logits)
            spans = [Span([0] * len(new), jobs[index].context.end, ()) for index, new in nodes.items()]
            leaves = {index: goals[index].leaves(roots[index], width)[: room[index]] for index in nodes}
            timings.append(Timing(spans, time.perf_counter() - start))
            start = time.perf_counter()
            if not (nodes := {index: new for index, new in leaves.items() if new}):
                return [goal.proposal(root)[0] for goal, root in zip(goals, roots, strict=True)], timings
            for index, new in nodes.items():
                room[index] -= len(new)
            logits = round_.grow(nodes)


def cheapest_vocabulary(sizes: Sequence[int], tokens: Sequence[int], cost_per_id: float) -> int:
    """Which of these ascending sizes to draft with, after a text of these tokens.

    `cost_per_id` is the time of one id's logit, as a part of the target's step. Each part of a step that
    drafting takes loses about as much speed as that part of the guesses does by being out of reach.
    """
    ordered = sorted(tokens)

    def loss(size: int) -> float:
        return size * cost_per_id + (len(ordered) - bisect_right(ordered, size - 1)) / max(1, len(ordered))

    return min(sizes, key=loss)


def _branch(
    runner: HeadRunner, jobs: Sequence[Job], goals: Sequence[Goal], nodes: Nodes, logits: torch.Tensor
) -> None:
    """Gives the nodes their children."""
    requests = [
        SampleRequest(
            jobs[index].sampling,
            jobs[index].processors,
            jobs[index].context.end + 1,
            [node.path for node in new],
            jobs[index].limits.max_children,
            optional_grammar=True,
        )
        for index, new in nodes.items()
    ]
    ends = accumulate(map(len, nodes.values()))
    rows = [range(end - len(new), end) for new, end in zip(nodes.values(), ends, strict=True)]
    sampled = runner.backend.sampler(requests, rows)(StepOutput(logits, rows))
    for (index, new), samples in zip(nodes.items(), sampled, strict=True):
        for row, node in enumerate(new):
            goals[index].branch(node, samples, row)
