"""Rows of logits as the sampler's kernels read them: penalised, masked, and cut into chunks.

A job is one row to sample. Each chunk of each job has its own program, so even one row fills the GPU.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

JOB = np.dtype(
    [
        ("row", "i4"),  # of the raw logits
        ("copy", "i4"),  # the row of the penalised logits to read instead, or -1
        ("size", "i4"),  # only ids below this are chosen
        ("mask", "i4"),  # where the bits of the allowed tokens start in the table of jobs, or -1
        ("mask_words", "i4"),  # the tokens beyond these are allowed
        ("count", "i4"),  # how many tokens to rank
        ("probe", "i4"),  # the token whose raw logit is wanted, or -1 for the best one
        ("filters", "i4"),  # how many of top-k and top-p apply
        ("top_k", "i4"),  # 0 for no limit
        ("top_p", "f4"),
        ("min_p_gap", "f4"),  # how far below the largest logit min-p cuts
        ("sharpness", "f4"),  # 1 / temperature, or 0 for greedy
        ("stream", "u8"),  # of the noise
    ]
)
# Each field's place, in 32-bit words.
ROW, COPY, SIZE, MASK, MASK_WORDS, COUNT, PROBE, FILTERS, TOP_K, TOP_P, MIN_P_GAP, SHARPNESS, STREAM = (
    tl.constexpr(word) for word in range(len(JOB.names or ()))
)
JOB_WORDS = tl.constexpr(JOB.itemsize // 4)
INFINITY = tl.constexpr(float("inf"))

_LARGEST_CHUNK, SMALLEST_CHUNK = 2048, 128
WARPS = 8
_PENALTY_BLOCK = 1024


class Rows(NamedTuple):
    """The first arguments of every kernel that calls `load_chunk`."""

    jobs: torch.Tensor  # int32: the jobs, and then their masks
    logits: torch.Tensor
    stride: int
    width: int
    penalised: torch.Tensor  # contiguous

    @property
    def chunk(self) -> int:
        return min(_LARGEST_CHUNK, max(SMALLEST_CHUNK, 1 << (self.width - 1).bit_length()))

    @property
    def chunks(self) -> int:
        return -(-self.width // self.chunk)


@triton.jit
def load_float(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.float32, bitcast=True)


@triton.jit
def load_chunk(
    job: tl.tensor,
    tokens: tl.tensor,
    jobs: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    penalised: tl.tensor,
) -> tl.tensor:
    """The job's logits of these tokens, and -inf for those that it may not choose."""
    copy, mask = tl.load(job + COPY), tl.load(job + MASK)
    if copy < 0:
        row = logits + tl.load(job + ROW).to(tl.int64) * stride
    else:
        row = penalised + copy.to(tl.int64) * width
    inside = tokens < tl.minimum(tl.load(job + SIZE), width)
    values = tl.load(row + tokens, inside, -INFINITY)
    if mask >= 0:
        words = tl.load(jobs + mask + (tokens >> 5), tokens >> 5 < tl.load(job + MASK_WORDS), -1)
        values = tl.where((words >> (tokens & 31) & 1) != 0, values, -INFINITY)
    return values


def penalise(
    logits: torch.Tensor,
    rows: torch.Tensor,
    ranges: torch.Tensor,
    strengths: torch.Tensor,
    entries: torch.Tensor,
    paths: torch.Tensor,
    most_entries: int,
) -> torch.Tensor:
    """Copies of these rows of the logits, with biases and penalties applied.

    For each row, `ranges` has the start and end of its `entries` and of its tokens in `paths`, and
    `strengths` its repetition, presence and frequency penalties, in fp64. An entry is four int32: a token,
    its bias as fp32 bits, whether the prompt has it, and how often the output does. A row has one entry for
    each token that may change.
    """
    copies = logits.index_select(0, rows)
    grid = len(rows), max(1, -(-most_entries // _PENALTY_BLOCK))
    _penalise[grid](copies, copies.shape[1], ranges, strengths, entries, paths, BLOCK=_PENALTY_BLOCK)
    return copies


@triton.jit(do_not_specialize=["width"])
def _penalise(
    copies: tl.tensor,
    width: tl.tensor,
    ranges: tl.tensor,
    strengths: tl.tensor,
    entries: tl.tensor,
    paths: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    ranges += 4 * row
    strengths += 3 * row
    index = tl.load(ranges) + tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    entry = entries + 4 * index
    tokens = tl.load(entry, index < tl.load(ranges + 1), -1)
    inside = (tokens >= 0) & (tokens < width)
    counts = tl.load(entry + 3, inside, 0)
    for at in range(tl.load(ranges + 2), tl.load(ranges + 3)):
        counts += (tokens == tl.load(paths + at)).to(tl.int32)

    # Each step rounds as the host's does, so that the same logits tie.
    places = copies + row * width + tokens
    values = tl.load(places, inside, 0.0) + tl.load(entry + 1, inside, 0).to(tl.float32, bitcast=True)
    seen = (counts > 0) | (tl.load(entry + 2, inside, 0) != 0)
    factor = tl.where(seen, tl.load(strengths).to(tl.float32), 1.0)
    values = tl.where(values > 0, tl.div_rn(values, factor), values * factor)
    cost = tl.where(counts > 0, tl.load(strengths + 1) + tl.load(strengths + 2) * counts.to(tl.float64), 0.0)
    tl.store(places, (values.to(tl.float64) - cost).to(tl.float32), inside)
