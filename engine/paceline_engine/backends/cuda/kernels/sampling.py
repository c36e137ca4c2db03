"""Each job's best tokens by logit / temperature + noise. Every chunk ranks its own, and a merge follows."""

import torch
import triton
import triton.language as tl

from paceline_engine.backends.cuda.kernels.logits import (
    COUNT,
    INFINITY,
    JOB_WORDS,
    PROBE,
    ROW,
    SHARPNESS,
    STREAM,
    WARPS,
    Rows,
    load_chunk,
    load_float,
)
from paceline_engine.backends.cuda.kernels.thresholds import least_kept

# The ranking of a job, and that of a chunk, is all fp32. It starts with:
_MOST = tl.constexpr(0)  # the largest logit, or infinity if one is NaN
_LEAST = tl.constexpr(1)  # the filters drop the logits below this
_TOTAL = tl.constexpr(2)  # the sum of exp(score - the best score)
_PROBED = tl.constexpr(3)  # the raw logit of the job's probe
_RANKED = tl.constexpr(4)  # from here on, pairs of a token and its score, best first


def rank(rows: Rows, jobs: int, count: int, scratch: torch.Tensor | None) -> torch.Tensor:
    """Each job's ranking. `count` is the most that any job has, and `scratch` is from `thresholds.search`.

    A greedy job's scores are its logits. When the tokens run out, the scores are -inf.
    """
    chunks, length = rows.chunks, _RANKED.value + 2 * count
    if scratch is None:
        scratch = rows.jobs.new_empty((jobs, 1), dtype=torch.int64)
    parts, rankings = rows.logits.new_empty((jobs, chunks, length)), rows.logits.new_empty((jobs, length))
    _rank_chunks[jobs, chunks](
        *rows, scratch, scratch.shape[1], parts, length, CHUNK=rows.chunk, num_warps=WARPS
    )
    lanes = max(32, 1 << (chunks - 1).bit_length())
    _merge_chunks[(jobs,)](*rows[:4], parts, rankings, length, chunks, LANES=lanes, num_warps=1)
    return rankings


@triton.jit
def gumbel(tokens: tl.tensor, stream: tl.tensor) -> tl.tensor:
    """The noise of sampling/noise.py. `stream` points to the two halves of its `noise_stream`."""
    low, high = tl.load(stream).to(tl.uint32), tl.load(stream + 1).to(tl.uint32)
    bits = _scramble(_scramble(tokens.to(tl.uint32) + low) ^ high)
    uniform = tl.minimum((bits >> 1 | 1).to(tl.float32) * 2.0**-31, 1 - 2.0**-24)
    # The large noise, which decides the winner, comes from small u. There 1 - u rounds and a fast logarithm
    # is coarse, so -ln(1 - u) is taken from the series of 2 atanh(u / (2 - u)).
    ratio = uniform / (2 - uniform)
    square = ratio * ratio
    series = ratio * (2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7))))
    return -tl.log(tl.where(uniform < 0.25, series, -tl.log(1 - uniform)))


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16


@triton.jit(do_not_specialize=["stride", "width", "scratch_stride", "length"])
def _rank_chunks(
    jobs: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    penalised: tl.tensor,
    scratch: tl.tensor,
    scratch_stride: tl.tensor,
    parts: tl.tensor,
    length: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """Noisy scores are measured from the chunk's own largest logit, so no pass has to find the row's."""
    index, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK
    job = jobs + index * JOB_WORDS
    part = parts + (index * tl.num_programs(1) + tl.program_id(1)) * length
    tokens = first + tl.arange(0, CHUNK)
    scores = load_chunk(job, tokens, jobs, logits, stride, width, penalised)
    least = least_kept(job, scratch + index * scratch_stride)
    most = tl.max(tl.where(scores < INFINITY, scores, INFINITY))
    tl.store(part + _MOST, most)
    tl.store(part + _LEAST, least)
    total = 0.0
    if (tl.abs(most) < INFINITY) & (most >= least):
        sharpness = load_float(job + SHARPNESS)
        if sharpness > 0:
            noisy = (scores - most) * sharpness + gumbel(tokens, job + STREAM)
            scores = tl.where(scores >= least, noisy, -INFINITY)
        total = tl.sum(tl.exp(scores - tl.max(scores)))
        for place in range(tl.load(job + COUNT)):
            best, at = tl.max(scores, 0, return_indices=True)  # the first of equals
            pair = part + _RANKED + 2 * place
            tl.store(pair, (first + at).to(tl.float32))
            tl.store(pair + 1, best)
            scores = tl.where(tokens == first + at, -INFINITY, scores)
    tl.store(part + _TOTAL, total)


@triton.jit(do_not_specialize=["stride", "width", "length", "chunks"])
def _merge_chunks(
    jobs: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    rankings: tl.tensor,
    length: tl.tensor,
    chunks: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Each lane follows one chunk's ranking, and moves on when its head is the best."""
    index, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    job, ranking = jobs + index * JOB_WORDS, rankings + index * length
    parts += index * chunks * length
    starts, inside = lanes * length, lanes < chunks
    mosts = tl.load(parts + starts + _MOST, inside, -INFINITY)
    totals = tl.load(parts + starts + _TOTAL, inside, 0.0)
    most, ranked = tl.max(mosts), totals > 0
    sharpness = load_float(job + SHARPNESS)
    shifts = tl.where(ranked, (mosts - most) * sharpness, 0.0)

    heads = starts + _RANKED
    scores = tl.load(parts + heads + 1, ranked, -INFINITY) + shifts
    tl.store(ranking + _MOST, most)
    tl.store(ranking + _LEAST, tl.load(parts + _LEAST))
    tl.store(ranking + _TOTAL, tl.sum(totals * tl.exp(scores - tl.max(scores))))
    probe = tl.load(job + PROBE)
    for place in range(tl.load(job + COUNT)):
        tokens = tl.load(parts + heads, ranked, 0.0)
        best, lane = tl.max(tl.load(parts + heads + 1, ranked, -INFINITY) + shifts, 0, return_indices=True)
        token = tl.sum(tl.where(lanes == lane, tokens, 0.0))
        tl.store(ranking + _RANKED + 2 * place, token)
        tl.store(ranking + _RANKED + 2 * place + 1, best)
        probe = tl.where(probe < 0, token.to(tl.int32), probe)
        heads += tl.where(lanes == lane, 2, 0)
    row = logits + tl.load(job + ROW).to(tl.int64) * stride
    tl.store(ranking + _PROBED, tl.load(row + probe, probe < width, -INFINITY))
