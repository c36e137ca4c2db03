"""Sampling on the device. A step samples all its rows at once, and only their best tokens reach the host.

A row whose grammar mask comes after the step is sampled again when it is read.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from weakref import WeakSet

import numpy as np
import torch

from paceline_engine.backends.cuda.penalties import Penaliser
from paceline_engine.backends.cuda.sampling_jobs import (
    ANY_SIZE,
    Job,
    Mask,
    Ranking,
    allows,
    masks_to_try,
    stage_jobs,
)
from paceline_engine.backends.cuda.uploads import Uploads
from paceline_engine.batch import StepOutput
from paceline_engine.devices import exiting_if_lost, make_current
from paceline_engine.grammar.protocol import GrammarError
from paceline_engine.sampling.logprobs import Logprob, logprob_from
from paceline_engine.sampling.processors import NOTHING_ALLOWED, LogitsProcessors, Penalties
from paceline_engine.sampling.sampler import Sampling, Split, UnusableLogits, distribution_over
from paceline_engine.sampling.samples import SampleRequest, Samples
from paceline_engine.tree import Distribution

_GREEDY = Sampling()
_RANDOM = np.random.default_rng()


class DeviceSampler:
    def __init__(self, device: torch.device, uploads: Uploads) -> None:
        self._device, self._uploads = device, uploads
        self._penaliser = Penaliser(uploads)

    def prepare(
        self, requests: Sequence[SampleRequest], rows: Sequence[range]
    ) -> Callable[[StepOutput], list[Samples]]:
        """Stages the step's parameters. The function that it returns samples, and waits for the device."""
        step = _Step(self._device, self._uploads)
        spans, penalised, copies = [], [], 0
        for request, own in zip(requests, rows, strict=True):
            copied = bool(request.paths) and request.processors.penalties.change_logits
            spans.append(DeviceSamples(step, request, own, copies if copied else None))
            if copied:
                penalised.append((request, own))
                copies += len(request.paths)
        penalise = self._penaliser.stage(penalised) if penalised else None
        jobs = [job for span in spans for job in span.first_jobs()]
        run = stage_jobs(jobs, self._uploads) if jobs else None

        def sample(output: StepOutput) -> list[Samples]:
            make_current(self._device)
            step.logits = output.logits
            step.penalised = penalise(output.logits) if penalise else output.logits
            if run:
                run(step.logits, step.penalised)
            else:
                output.wait()
            return list(spans)

        return sample

    def warm_up(self, logits: torch.Tensor) -> None:
        """Compiles every kernel for logits of this width. They must have a row."""
        processors = LogitsProcessors(Penalties(presence_penalty=1.0), (), ())
        request = SampleRequest(Sampling(1.0, top_p=0.5), processors, 0, [(0,)])
        self.prepare([request], [range(1)])(StepOutput(logits, [range(1)]))


class _Step:
    """What the spans of one step share."""

    logits: torch.Tensor
    penalised: torch.Tensor

    def __init__(self, device: torch.device, uploads: Uploads) -> None:
        self.device, self.uploads = device, uploads
        # Drafts under grammars, whose masks arrive together. A cycle would delay freeing the logits.
        self.drafts: WeakSet[DeviceSamples] = WeakSet()

    def run(self, jobs: Sequence[Job]) -> None:
        make_current(self.device)
        with exiting_if_lost(self.device):
            stage_jobs(jobs, self.uploads)(self.logits, self.penalised)

    def ranking(self, job: Job) -> Ranking:
        if job.ranking is None:
            self.run([job])
        assert job.ranking
        return job.ranking


class DeviceSamples(Samples):
    def __init__(self, step: _Step, request: SampleRequest, rows: range, first_copy: int | None) -> None:
        """`rows` are the span's in the logits, and `first_copy` is where its penalised rows start."""
        super().__init__(request)
        self._step, self._rows, self._first_copy = step, rows, first_copy
        self._first = rows.stop - len(request.paths)
        self._size = ANY_SIZE if request.vocabulary_size is None else request.vocabulary_size
        self._masked: dict[int, list[Job]] = {}  # for each row whose masks are known, a job for each
        self._unmasked: dict[int, Job] = {}
        self._raw: dict[int, Job] = {}  # for logprobs
        self._likeliest: DeviceSamples | None = None
        if request.optional_grammar and request.processors.grammar:
            step.drafts.add(self)

    def first_jobs(self) -> Iterator[Job]:
        """What is worth running with the step."""
        request = self.request
        for row in range(len(request.paths)):
            try:
                yield self._masked_jobs(row)[0]
            except GrammarError:
                if request.optional_grammar or self._keeps_allowed_winner:
                    yield self._unmasked_job(row)
            if request.logprobs is not None:
                yield self._raw.setdefault(row, _raw_job(self._first + row, request.logprobs))

    def top(self, row: int) -> list[tuple[int, float]]:
        ranking = self._step.ranking(self._settled(row))
        best = ranking.best
        return [(token, math.exp(score - best[0][1]) / ranking.total) for token, score in best]

    def sparse_distribution(self, row: int, limit: int) -> Distribution | None:
        if not self._likeliest or self._likeliest.request.count != limit:
            # A draft reads all of a span's rows, so they are ranked together.
            request = replace(self.request, sampling=_GREEDY, count=limit, logprobs=None, tokens_only=False)
            self._likeliest = DeviceSamples(self._step, request, self._rows, self._first_copy)
            self._likeliest._output_length = self._output_length
            if jobs := list(self._likeliest.first_jobs()):
                self._step.run(jobs)
        if not (best := self._step.ranking(self._likeliest._settled(row)).best):
            return None
        tokens, logits = zip(*best, strict=True)
        return distribution_over(np.array(tokens), np.array(logits, np.float32), self.request.sampling)

    def split(self, row: int, tokens: Sequence[int]) -> Split | None:
        with exiting_if_lost(self._step.device):
            return self._split(row, tokens)

    def _split(self, row: int, tokens: Sequence[int]) -> Split | None:
        step, job, how = self._step, self._settled(row), self.request.sampling
        ranking = step.ranking(job)
        if not ranking.best:
            return None
        make_current(step.device)
        logits = (step.logits[job.row] if job.copy < 0 else step.penalised[job.copy])[: job.size]
        if not all(0 <= token < len(logits) for token in tokens):  # the device would assert, and be lost
            raise IndexError("a token is outside the vocabulary")
        named, kept = step.uploads.stage(np.array(tokens, np.int64)), logits >= ranking.least
        if job.mask is not None:
            words = step.uploads.stage(job.mask.copy())()
            bits = words[:, None] >> torch.arange(32, dtype=torch.int32, device=step.device) & 1
            kept[: bits.numel()] &= bits.view(-1)[: len(kept)].bool()
        weights = ((logits.double() - ranking.most) / how.effective_temperature).exp().where(kept, 0.0)
        sums = weights.index_fill(0, named(), 0.0).cumsum(0)
        # The other token is drawn now, in case it is needed, which saves a round trip.
        other = torch.searchsorted(sums[:-1], sums[-1:] * _RANDOM.random(), right=True)
        found = torch.cat([weights[named()], sums[-1:], other.double()]).cpu().numpy()
        return Split(found[:-1] / found[:-1].sum(), lambda _: int(found[-1]))

    def logprob(self, row: int, token: int, alternatives: int) -> Logprob:
        raw = self._raw.get(row)
        if raw and raw.ranking and alternatives <= raw.count:
            for job in (*self._masked.get(row, ()), raw):
                if job.ranking and [each for each, _ in job.ranking.best[:1]] == [token]:
                    return _logprob(token, job.ranking.probed, raw.ranking, alternatives)
        ranking = self._step.ranking(_raw_job(self._first + row, alternatives, token))
        return _logprob(token, ranking.probed, ranking, alternatives)

    def prompt_logprobs(self, start: int, tokens: Sequence[int], alternatives: int) -> list[Logprob]:
        jobs = [_raw_job(self._rows[at], alternatives, token) for at, token in enumerate(tokens, start)]
        if jobs:
            self._step.run(jobs)
        rankings = zip(tokens, map(self._step.ranking, jobs), strict=True)
        return [_logprob(token, ranking.probed, ranking, alternatives) for token, ranking in rankings]

    @property
    def _keeps_allowed_winner(self) -> bool:
        """Whether the unmasked winner stands if the mask allows it. A mask moves a filter's threshold."""
        request = self.request
        return request.tokens_only and request.count == 1 and not request.sampling.filters

    def _settled(self, row: int) -> Job:
        """The job that samples the row as the host would. Raises GrammarError."""
        try:
            jobs = self._masked_jobs(row)
            if jobs[0].ranking is None:
                self._catch_up(row, jobs[0])
            for job in jobs:
                if self._step.ranking(job).most > -math.inf:
                    return job
            if self.request.processors.grammar:
                raise GrammarError(NOTHING_ALLOWED)
            return jobs[-1]
        except GrammarError:
            if self.request.optional_grammar:
                return self._unmasked_job(row)
            raise

    def _catch_up(self, row: int, job: Job) -> None:
        """Ranks a row whose mask has come since the step."""
        free = self._unmasked.get(row)
        if self._keeps_allowed_winner and free and free.ranking and free.copy == job.copy:
            best = free.ranking.best
            if best and allows(job.mask, best[0][0]):
                job.ranking = free.ranking
                return
        ready = [each for span in self._step.drafts for each in span._ready_jobs() if each is not job]
        self._step.run([job, *ready])

    def _ready_jobs(self) -> list[Job]:
        """Those whose masks have come, and that have not run."""
        for row in range(len(self.request.paths)):
            with suppress(GrammarError):
                self._masked_jobs(row)
        return [jobs[0] for jobs in self._masked.values() if jobs[0].ranking is None]

    def _masked_jobs(self, row: int) -> list[Job]:
        """Raises GrammarError."""
        if row not in self._masked:
            masks = masks_to_try(self.request.processors, self._uncommitted(row), self._size)
            self._masked[row] = [self._job(row, mask) for mask in masks]
        return self._masked[row]

    def _unmasked_job(self, row: int) -> Job:
        if row not in self._unmasked:
            job = self._unmasked[row] = self._job(row, None)
            if self.request.optional_grammar:  # the host then samples the raw logits
                job.copy = -1
        return self._unmasked[row]

    def _job(self, row: int, mask: Mask | None) -> Job:
        request, copy = self.request, -1 if self._first_copy is None else self._first_copy + row
        return Job(
            self._first + row, self._size, request.count, request.sampling, self._position(row), copy, mask
        )


def _raw_job(row: int, alternatives: int, probe: int = -1) -> Job:
    return Job(row, ANY_SIZE, max(1, alternatives), _GREEDY, probe=probe)


def _logprob(token: int, logit: float, raw: Ranking, alternatives: int) -> Logprob:
    if not math.isfinite(raw.most):
        raise UnusableLogits
    return logprob_from(token, logit, raw.best[:alternatives], raw.most + math.log(raw.total))
