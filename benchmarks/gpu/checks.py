"""Checks a model's first layers at their real width: parity, graphs against eager steps, and waits."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.batches import NUCLEUS, requests_for, tree
from benchmarks.gpu.journal import Journal
from benchmarks.gpu.machine import Machine
from benchmarks.gpu.random_models import in_transformers, load_random
from benchmarks.gpu.shapes import Shape
from benchmarks.gpu.sizes import TREE_ROWS, Sizes
from paceline_engine.batch import Span
from paceline_engine.cache.pages import PAGE_SIZE, Moves, pages_for
from paceline_engine.runner import Runner
from paceline_engine.tree import Tree

_TOLERANCE = 2  # times the error of transformers in bf16
_ACCEPTED = (1, 4, 11)  # a branch of `tree`
_SHORT_SEQUENCES = (2, 5, 4)
_SINGLE_ROWS = 4


class CheckFailed(Exception):
    pass


@dataclass(frozen=True)
class Step:
    kind: str
    spans: list[Span]
    prefixes: list[list[int]]  # the tokens that each row of logits follows
    moves: Moves = field(default_factory=dict)

    def run(self, runner: Runner) -> torch.Tensor:
        return runner.run(self.spans, dict(self.moves)).logits


def run(machine: Machine, journal: Journal, sizes: Sizes, shape: Shape) -> None:
    started = time.monotonic()
    slots = sizes.checked_prompt + TREE_ROWS + (1 + len(_SHORT_SEQUENCES)) * PAGE_SIZE
    runner = load_random(shape, machine.device, slots, sizes.prefill_rows)
    journal.say(
        f"cut to a depth of {shape.layers}, it compiled and loaded in {time.monotonic() - started:.0f} s"
    )
    steps = list(steps_of(sizes, runner.vocabulary_size))
    with patch.object(runner._forward._model, "layers", None):  # only a replay can run them now
        logits = torch.cat([step.run(runner) for step in steps])
    checks = {
        "graphs": partial(check_graphs, runner, steps, logits),
        "waits": partial(check_waits, machine, runner, steps),
        "parity": partial(check_parity, shape, steps, logits),
    }
    for name, check in checks.items():
        with journal.section(name):
            journal.write("passed", f"{name}: {check()}", check=name)


def steps_of(sizes: Sizes, vocabulary: int) -> Iterator[Step]:
    """A sequence's prefill, a tree, and single rows after an accepted branch; then other sequences."""
    dice, length = np.random.default_rng(0), sizes.checked_prompt

    def random_tokens(count: int) -> list[int]:
        return dice.choice(vocabulary, count).tolist()

    tokens, shape = random_tokens(length), tree(TREE_ROWS, length)
    pages = shape.pages  # in order, so that a slot's place in the pool is its position
    for start in range(0, length, sizes.prefill_rows):
        end = min(length, start + sizes.prefill_rows)
        span = Span(tokens[start:end], start, pages, outputs=2)
        yield Step("a prefill", [span], [tokens[: end - 1], tokens[:end]])

    root, *nodes = random_tokens(TREE_ROWS)
    prefixes = [[*tokens, root, *path] for path in Tree(tuple(nodes), tuple(shape.parents)).paths()]
    yield Step("a tree", [Span([root, *nodes], length, pages, shape.parents, TREE_ROWS)], prefixes)

    moves = {length + 1 + place: length + 1 + node for place, node in enumerate(_ACCEPTED)}
    tokens = prefixes[1 + _ACCEPTED[-1]]
    for token in random_tokens(_SINGLE_ROWS):
        yield Step("one row", [Span([token], len(tokens), pages)], [tokens := [*tokens, token]], moves)
        moves = {}

    others = enumerate(map(random_tokens, _SHORT_SEQUENCES), pages_for(shape.end))
    spans = [Span(own, 0, [page], outputs=2) for page, own in others]
    prefixes = [list(each) for span in spans for each in (span.tokens[:-1], span.tokens)]
    yield Step("several sequences", spans, prefixes)


def check_graphs(runner: Runner, steps: list[Step], replayed: torch.Tensor) -> str:
    for layer in runner.pool.layers:
        for tensor in layer.values():
            tensor.zero_()
    with patch.object(runner._forward, "_replays", {}):
        eager = torch.cat([step.run(runner) for step in steps])
    if not torch.equal(eager, replayed):
        raise CheckFailed(f"replays differ from eager steps by up to {_errors(replayed, eager).max():.2e}")
    return "same bits as eager"


def check_waits(machine: Machine, runner: Runner, steps: list[Step]) -> str:
    """The forward pass never waits for the device. The sampler waits once, for the tokens."""
    for step in {step.kind: step for step in reversed(steps)}.values():  # the first of each kind
        forward = partial(step.run, runner)
        if machine.waits_in(forward) or not machine.runs_ahead(forward):
            raise CheckFailed(f"the forward pass of {step.kind} waits for the device")
    spans = next(step.spans for step in steps if step.kind == "one row")
    if (waits := machine.waits_in(partial(runner.step, spans, requests_for(spans, NUCLEUS), {}))) != 1:
        raise CheckFailed(f"a step with sampling waits {waits} times")
    return "only for the tokens"


def check_parity(shape: Shape, steps: list[Step], logits: torch.Tensor) -> str:
    """Against transformers in fp32, with the error of transformers in bf16 as the yardstick."""
    prefixes = [prefix for step in steps for prefix in step.prefixes]
    exact, rounded = (
        _logits_of_transformers(shape, prefixes, logits.device, dtype)[:, : logits.shape[1]]
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours, theirs = _errors(logits, exact), _errors(rounded, exact)
    # Rounding can change a row's choice of experts, so there a quarter of the rows may be far off.
    part = 0.75 if shape.experts > 1 else 1.0
    limit = _TOLERANCE * np.quantile(theirs, part, method="lower")
    kinds = np.array([step.kind for step in steps for _ in step.prefixes])
    for kind in dict.fromkeys(kinds):
        if not (error := np.quantile(ours[kinds == kind], part, method="lower")) <= limit:
            raise CheckFailed(f"in {kind}, the logits are off by {error:.2%}, and the limit is {limit:.2%}")
    return f"median error {np.median(ours):.2%}; transformers in bf16 has {np.median(theirs):.2%}"


@torch.no_grad()
def _logits_of_transformers(
    shape: Shape, prefixes: list[list[int]], device: torch.device, dtype: torch.dtype
) -> torch.Tensor:
    model = in_transformers(shape, device, dtype, experts="eager")
    with sdpa_kernel(SDPBackend.MATH):  # the others may plan anew for each length
        inputs = (torch.tensor([prefix], device=device) for prefix in prefixes)
        return torch.cat([model(ids, use_cache=False, logits_to_keep=1).logits[0].float() for ids in inputs])


def _errors(logits: torch.Tensor, expected: torch.Tensor) -> np.ndarray:
    """For each row, as a part of the spread of its logits."""
    return ((logits - expected).std(dim=1) / expected.std(dim=1)).cpu().numpy()
