"""A step on several ranks. Rank 0 broadcasts the batch, and each rank runs its share of the model on it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from paceline_engine.batch import Batch, Forward, Span
from paceline_engine.cache.pages import StateUse, pages_for
from paceline_engine.cache.pool import KVPool
from paceline_engine.devices import make_current
from paceline_engine.parallel.group import Group
from paceline_engine.parallel.sharding import share_of

# Each micro-batch reads a stage's weights again, so it needs enough rows to outweigh that cost.
_MIN_MICRO_BATCH_ROWS = {"cpu": 16, "cuda": 128}
_MICRO_BATCHES_PER_STAGE = 2


class ParallelForward:
    """The whole model's forward pass, on rank 0. The other ranks `follow`."""

    def __init__(self, share: Forward, group: Group, embedding_rows: int) -> None:
        """Every rank must call this."""
        self._share = share
        self._group = group
        self._embedding_rows = embedding_rows
        self.cache_specs, self.weight_bytes = share.cache_specs, share.weight_bytes
        self.hidden_size, self.activations = share.hidden_size, share.activations
        stages = range(group.parallel.pp_size)
        counts = group.all_reduce_min(
            *(-share.tap_count * (stage == group.parallel.pp_rank) for stage in stages)
        )
        self._stage_taps, self.tap_count = [-count for count in counts], -sum(counts)

    def attach(self, pool: KVPool) -> None:
        self._share.attach(pool)
        self._pool = pool

    def __call__(self, batch: Batch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        parallel = self._group.parallel
        with self._group.in_step():
            self._group.broadcast({"moves": batch.moves, "spans": [_as_json(span) for span in batch.spans]})
            parts, rows = self._run(batch), len(batch.output_rows)
            self._receive_taps(len(batch.tokens))
            if not rows:
                return torch.empty(0, self._embedding_rows, device=self._pool.device)
            for tp_rank in range(len(parts), parallel.tp_size):
                tokens = share_of(self._embedding_rows, tp_rank, parallel.tp_size)
                logits = torch.empty(rows, tokens.stop - tokens.start, device=self._pool.device)
                parts.append(self._group.from_rank(parallel.ranks - parallel.tp_size + tp_rank, logits))
        return torch.cat(parts, dim=1)

    def follow(self) -> NoReturn:
        with self._group.in_step():
            while True:
                message = self._group.broadcast()
                batch = Batch([_from_json(*span) for span in message["spans"]], message["moves"])
                if batch.moves:
                    self._pool.move(batch.moves)
                parts = self._run(batch)
                if self.tapped and not self._group.parallel.tp_rank:  # a stage's ranks all have the same
                    self._group.to_leader(torch.stack(self.tapped).to(self.activations))
                for logits in parts:
                    if len(logits):
                        self._group.to_leader(logits)

    def _receive_taps(self, rows: int) -> None:
        for stage, count in enumerate(self._stage_taps):
            if stage and count:
                size, sender = (count, rows, self.hidden_size), stage * self._group.parallel.tp_size
                into = torch.empty(size, dtype=self.activations, device=self._pool.device)
                self.tapped += self._group.from_rank(sender, into).unbind()

    def _run(self, step: Batch) -> list[torch.Tensor]:
        """This rank's columns of the logits, if any. Sends are asynchronous, so that stages overlap."""
        parallel, device, dtype = self._group.parallel, self._pool.device, self.activations
        make_current(device)
        most = 1 if parallel.pp_size == 1 else _MICRO_BATCHES_PER_STAGE * parallel.pp_size
        outputs, sending, tapped = [], [], []
        parts = micro_batches(step.spans, most, _MIN_MICRO_BATCH_ROWS[device.type])
        for batch in map(Batch, parts) if len(parts) > 1 else [step]:
            hidden = None
            if parallel.pp_rank:
                size = len(batch.tokens), self.hidden_size
                hidden = self._group.from_previous_stage(torch.empty(size, dtype=dtype, device=device))
            outputs.append(self._share(batch, hidden))
            tapped.append(self._share.tapped)
            if not parallel.last_stage:
                sending.append(self._group.to_next_stage(outputs[-1]))
        for send in sending:
            send.wait()
        self.tapped = [torch.cat(each) for each in zip(*tapped, strict=True)]
        return [torch.cat(outputs).float()] if parallel.last_stage else []


def micro_batches(spans: Sequence[Span], most: int, min_rows: int) -> list[list[Span]]:
    """About equal parts of a step, in its order. A span is cut only within its trunk."""
    rows = sum(len(span.tokens) for span in spans)
    size = -(-rows // max(1, min(most, rows // min_rows)))
    batches: list[list[Span]] = []
    room = 0
    for span in spans:
        while span.tokens:
            if room <= 0:
                batches.append([])
                room = size
            count = room if span.start + room < span.trunk else len(span.tokens)
            first, span = _cut(span, count)
            batches[-1].append(first)
            room -= count
    return batches


def _cut(span: Span, count: int) -> tuple[Span, Span]:
    """Its first `count` rows, and the rest, which resumes from the state that they leave."""
    later, middle, use = len(span.tokens) - count, span.start + count, span.state
    before = [save for save in use.saves if save[0] <= middle]
    resumed = StateUse(use.target, use.target, (), use.saves[len(before) :])
    rest = replace(
        span, tokens=span.tokens[count:], start=middle, outputs=min(span.outputs, later), state=resumed
    )
    outputs, first_use = max(0, span.outputs - later), use._replace(saves=tuple(before))
    first = replace(span, tokens=span.tokens[:count], parents=(), outputs=outputs, state=first_use)
    return first if later else span, rest


def _as_json(span: Span) -> list[object]:
    pages, sliding = (list(each[: pages_for(span.end)]) for each in (span.pages, span.sliding_pages))
    return [list(span.tokens), span.start, pages, list(span.parents), span.outputs, span.state, sliding]


def _from_json(*fields: Any) -> Span:
    return replace(Span(*fields), state=StateUse(*fields[-2]))
