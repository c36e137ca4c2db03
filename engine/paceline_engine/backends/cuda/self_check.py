"""Compares the kernels and graphs with the reference, on the model and the GPU that are about to serve."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from paceline_engine.backends.cuda.forward import CudaForward
from paceline_engine.batch import Batch, Forward, Span, StepOutput
from paceline_engine.cache.pages import NO_STATE, PAGE_SIZE, StateUse
from paceline_engine.cache.pool import KVPool, SidePools
from paceline_engine.cache.specs import CacheSpec, state_bytes
from paceline_engine.sampling.processors import LogitsProcessors, Penalties
from paceline_engine.sampling.sampler import Sampling
from paceline_engine.sampling.samples import HostSamples, SampleRequest, Samples
from paceline_engine.tree import ROOT

PAGES = 23
_SHARED_PAGES = 8  # a context that is long enough for its keys to be split
_PREFILL_ROWS = (8, 24, 48, 96)  # each has product kernels of its own; three pages hold any
_SINGLE_ROWS = 5  # enough for one of them to be an outlier
_TREE = (ROOT, ROOT, 0, 1, 1, 4, 2)
_ACCEPTED = (1, 4, 5)  # a path in it
_OWN, _SAVED = range(2)  # recurrent states
# How far a row may be from the reference's, as a part of the spread of its values. The type is the narrower
# of the activations' and the cache's. SmolLM2, GPT-2 and Granite reached 0.05 in bf16, and 0.13 with fp8.
_LIMITS = {torch.float32: 0.005, torch.float16: 0.1, torch.bfloat16: 0.15, torch.float8_e4m3fn: 0.3}
_OUTLIERS = 0.25  # the part of a span's rows that may pass the limit, because rounding can change experts


class Mismatch(Exception):
    pass


def side_pools(specs: Sequence[CacheSpec]) -> SidePools:
    """What `row_errors` needs beside `PAGES` pages."""
    window = max((spec.window or 0 for spec in specs), default=0)
    return SidePools(len((_OWN, _SAVED)) if state_bytes(specs) else 0, PAGES if window else 0, window)


def check_errors(errors: Mapping[str, torch.Tensor], *dtypes: torch.dtype) -> None:
    """Raises Mismatch if `row_errors` are larger than rounding to these types explains."""
    for name, rows in errors.items():
        error = float(rows.quantile(1 - _OUTLIERS, interpolation="higher"))
        if not error <= max(_LIMITS[dtype] for dtype in dtypes):
            raise Mismatch(f"in {name}, its output differs from the reference's by {error:.1%}")


def row_errors(
    forward: CudaForward, pool: KVPool, context: int, vocabulary: int, first_stage: bool
) -> dict[str, torch.Tensor]:
    """By span. The ranks of a pipeline stage call it together."""
    dice = np.random.default_rng(0)
    shared = range(max(0, min(_SHARED_PAGES, (context - _PREFILL_ROWS[-1]) // PAGE_SIZE)))
    start, own = len(shared) * PAGE_SIZE, range(_SHARED_PAGES, PAGES)

    def span(rows: int, start: int, pages: Sequence[int], parents: Sequence[int] = ()) -> Span:
        return Span(dice.integers(vocabulary, size=rows).tolist(), start, pages, parents, rows)

    def run(model: Forward, spans: list[Span]) -> torch.Tensor:
        # Sliding pages have other numbers, so that a layer that takes the wrong table is seen.
        spans = [replace(each, sliding_pages=[PAGES - 1 - page for page in each.pages]) for each in spans]
        batch, hidden = Batch(spans), None
        if not first_stage:  # a state for each token that is the same in both runs, and exact in any type
            states = [
                np.random.default_rng(token).integers(-8, 9, model.hidden_size) for token in batch.tokens
            ]
            hidden = torch.from_numpy(np.stack(states)).to(pool.device, model.activations) / 8
        return model(batch, hidden).float()

    forward.reference.attach(pool)
    if start:
        run(forward.reference, [Span(dice.integers(vocabulary, size=start).tolist(), 0, shared, outputs=0)])
    # After a long context, a few keys seen wrongly would change too little. So one tree has none.
    rows = 1 + len(_TREE)
    spans = {
        "a tree": span(rows, 0, [own[0]], _TREE),
        "a tree after a long context": span(rows, start, [*shared, own[1]], _TREE),
        "steps of one row": span(_SINGLE_ROWS, start, [*shared, own[2]]),
    }
    for index, size in enumerate({min(size, forward.buckets[-1], context) for size in _PREFILL_ROWS}, 1):
        spans[f"a prefill of {size} tokens"] = span(size, start, [*shared, *own[3 * index : 3 * index + 3]])
    short, long, steps, *prompts = spans.values()
    singles = (
        [Span([token], at, steps.pages, state=StateUse(_OWN if at > start else NO_STATE, _OWN))]
        for at, token in enumerate(steps.tokens, start)
    )
    actual = torch.cat(
        [run(forward, batch) for batch in ([short, long], *singles, *([each] for each in prompts))]
    )
    expected = run(forward.reference, list(spans.values()))
    if pool.side.states:
        stateful = _steps_with_states(span, own[0])
        # The kernels go first, or they could read a state that only the reference has stored.
        actual = torch.cat([actual, *(run(forward, [each]) for each in stateful.values())])
        expected = torch.cat([expected, *(run(forward.reference, [each]) for each in stateful.values())])
        spans |= stateful
    errors = (actual - expected).std(dim=1) / expected.std(dim=1).clamp(min=1e-20)
    return dict(zip(spans, errors.split([each.outputs for each in spans.values()]), strict=True))


def _steps_with_states(span: Callable[..., Span], page: int) -> dict[str, Span]:
    """To be run in this order. They are short, because a convolution soon forgets a wrong history."""
    saved, trunk, rows = 4, 6, _SINGLE_ROWS
    uses = {
        "a step that saves a state": (
            span(trunk + len(_TREE), 0, [page], _TREE),
            StateUse(NO_STATE, _OWN, saves=[(saved, _SAVED)]),
        ),
        "a step that replays accepted nodes": (
            span(rows, trunk + len(_ACCEPTED), [page]),
            StateUse(_OWN, _OWN, _ACCEPTED),
        ),
        "a step that resumes from a saved state": (span(rows, saved, [page]), StateUse(_SAVED, _OWN)),
    }
    return {name: replace(each, state=use) for name, (each, use) in uses.items()}


def check_sampler(
    prepare: Callable[[Sequence[SampleRequest], Sequence[range]], Callable[[StepOutput], list[Samples]]],
    logits: torch.Tensor,
) -> None:
    """Raises Mismatch unless the device gives the host's tokens. It overwrites the two rows of `logits`."""
    logits.copy_(torch.from_numpy(np.random.default_rng(0).normal(0, 3, logits.shape).astype(np.float32)))
    biased = LogitsProcessors(Penalties(logit_bias={0: 50.0}), (), ())
    plain = LogitsProcessors(Penalties(), (), ())
    requests = [
        SampleRequest(Sampling(), biased, 1, [()], count=4),
        SampleRequest(Sampling(temperature=1.5, top_k=40, top_p=0.95, key=7), plain, 9, [()], count=4),
    ]
    output = StepOutput(logits, [range(1), range(1, 2)])
    on_device = prepare(requests, output.rows)(output)
    for samples, row, request in zip(on_device, output.host_logits(), requests, strict=True):
        if [token for token, _ in samples.top(0)] != [token for token, _ in HostSamples(row, request).top(0)]:
            raise Mismatch("its sampler chooses other tokens than the host's")
