"""One round trip to the sampler's kernels: a table of jobs goes up, and their best tokens come back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from paceline_engine.backends.cuda.kernels import thresholds
from paceline_engine.backends.cuda.kernels.logits import JOB, Rows
from paceline_engine.backends.cuda.kernels.sampling import rank
from paceline_engine.backends.cuda.uploads import Uploads
from paceline_engine.sampling.noise import noise_stream
from paceline_engine.sampling.processors import LogitsProcessors
from paceline_engine.sampling.sampler import Sampling

Mask = NDArray[np.int32]  # a bit for each token, set if it is allowed; the tokens beyond its end are too

ANY_SIZE = 2**24  # rankings hold token ids as fp32
_ROUNDS_TO_ONE = 1 - 2.0**-25  # in fp32


class Ranking(NamedTuple):
    """A job's result, as kernels/sampling.py lays it out."""

    most: float
    least: float
    total: float
    probed: float
    pairs: list[float]

    @property
    def best(self) -> list[tuple[int, float]]:
        """Tokens with their scores. There are none if the logits are unusable."""
        pairs = zip(self.pairs[::2], self.pairs[1::2], strict=True) if math.isfinite(self.most) else ()
        return [(int(token), score) for token, score in pairs if score > -math.inf]


@dataclass(slots=True)
class Job:
    """A row to sample. `JOB` describes the fields."""

    row: int
    size: int
    count: int
    sampling: Sampling
    position: int = 0
    copy: int = -1
    mask: Mask | None = None
    probe: int = -1
    ranking: Ranking | None = None  # once it has run


def stage_jobs(jobs: Sequence[Job], uploads: Uploads) -> Callable[[torch.Tensor, torch.Tensor], None]:
    """Returns a function of the raw and the penalised logits, which gives each job its ranking."""
    masks = {id(job.mask): job.mask for job in jobs if job.mask is not None}
    starts, end = {id(None): -1}, len(jobs) * JOB.itemsize // 4
    for identity, mask in masks.items():
        starts[identity], end = end, end + len(mask)
    table = np.array([_fields(job, starts[id(job.mask)]) for job in jobs], JOB)
    staged = uploads.stage(np.concatenate([table.view(np.int32), *masks.values()]))

    def run(logits: torch.Tensor, penalised: torch.Tensor) -> None:
        rows = Rows(staged(), logits, logits.stride(0), logits.shape[1], penalised)
        filters, count = int(table["filters"].max()), int(table["count"].max())
        filtered = filters or table["min_p_gap"].min() < math.inf
        scratch = thresholds.search(rows, len(jobs), filters) if filtered else None
        for job, found in zip(jobs, rank(rows, len(jobs), count, scratch).cpu().tolist(), strict=True):
            most, least, total, probed, *pairs = found
            job.ranking = Ranking(most, least, total, probed, pairs[: 2 * job.count])

    return run


def _fields(job: Job, mask: int) -> tuple[float, ...]:
    how, words = job.sampling, 0 if job.mask is None else len(job.mask)
    head = job.row, job.copy, job.size, mask, words, job.count, job.probe
    if how.greedy:
        return *head, 0, 0, 1.0, math.inf, 0.0, 0
    top_k = how.top_k if how.top_k < job.size else 0
    filters = (top_k > 0) + (how.top_p < _ROUNDS_TO_ONE)
    stream = noise_stream(how.key, job.position)
    return *head, filters, top_k, how.top_p, how.min_p_gap, 1 / how.effective_temperature, stream


def masks_to_try(processors: LogitsProcessors, path: Sequence[int], size: int) -> list[Mask | None]:
    """The first that leaves a token is the row's mask. Raises GrammarError."""
    allowed, banned = processors.allowed(path, size), processors.banned(path, size)
    if allowed is None:
        return [_all_but(banned.tobytes()), None] if len(banned) else [None]
    masks: list[Mask | None] = [_packed(allowed)]
    banned = banned[banned < len(allowed)]
    if allowed[banned].any():
        allowed[banned] = False
        masks.insert(0, _packed(allowed))
    return masks


def allows(mask: Mask | None, token: int) -> bool:
    return mask is None or token >> 5 >= len(mask) or bool(mask[token >> 5] >> (token & 31) & 1)


@lru_cache(maxsize=16)
def _all_but(tokens: bytes) -> Mask:
    """Cached, so that requests with the same end tokens upload one mask between them."""
    banned = np.frombuffer(tokens, np.int64)
    allowed = np.ones((banned.max() // 32 + 1) * 32, np.bool_)
    allowed[banned] = False
    return _packed(allowed)


def _packed(allowed: NDArray[np.bool_]) -> Mask:
    bits = np.packbits(allowed, bitorder="little").tobytes()
    return np.frombuffer(bits + bytes(-len(bits) % 4), np.int32)
