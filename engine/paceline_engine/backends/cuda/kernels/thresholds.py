"""The least logit that min-p, top-k and top-p keep, by radix selection instead of a sort.

Top-k and top-p both ask for the largest logit whose weight, with that of all above it, reaches a target. A
token weighs 1 for top-k, and its probability for top-p. Each pass adds the weights to a histogram over the
next 11 bits of the logits, and the following launch finds the bin in which the target is reached. So a filter
takes three passes. Weights are integers, whose sums do not depend on the order of the atomic additions.
"""

import torch
import triton
import triton.language as tl

from paceline_engine.backends.cuda.kernels.logits import (
    FILTERS,
    INFINITY,
    JOB_WORDS,
    MIN_P_GAP,
    SHARPNESS,
    SMALLEST_CHUNK,
    TOP_K,
    TOP_P,
    WARPS,
    Rows,
    load_chunk,
    load_float,
)

_BITS, _BINS, _PASSES = tl.constexpr(11), tl.constexpr(2048), tl.constexpr(3)
_UNIT = tl.constexpr(2.0**40)  # the likeliest token's weight for top-p
# A job's scratch starts with its peaks: the largest key among the tokens of each remainder modulo _PEAKS.
_PEAKS = tl.constexpr(SMALLEST_CHUNK)
# Then each pass has a record: a histogram, the key's bits that were known before it, and the weight wanted.
_RECORD = tl.constexpr(_BINS.value + 16)


def search(rows: Rows, jobs: int, filters: int) -> torch.Tensor:
    """Returns each job's scratch, for `least_kept`. `filters` is the most that any job has."""
    passes, grid, chunk = filters * _PASSES.value, (jobs, rows.chunks), rows.chunk
    scratch = rows.jobs.new_zeros((jobs, _PEAKS.value + passes * _RECORD.value), dtype=torch.int64)
    _find_peaks[grid](*rows, scratch, scratch.shape[1], CHUNK=chunk, num_warps=WARPS)
    for done in range(passes):
        _add_weights[grid](*rows, scratch, scratch.shape[1], done, CHUNK=chunk, num_warps=WARPS)
    return scratch


@triton.jit
def least_kept(job: tl.tensor, scratch: tl.tensor) -> tl.tensor:
    """The scratch is not read for a job without min-p, top-k or top-p."""
    filters, gap = tl.load(job + FILTERS), load_float(job + MIN_P_GAP)
    least = -gap
    if filters > 0:
        key, _ = _narrow(job, scratch, filters * _PASSES)
        least = _value_of(key)
    elif gap < INFINITY:
        least = _value_of(tl.max(tl.load(scratch + tl.arange(0, _PEAKS)))) - gap
    return least


@triton.jit
def _key_of(values: tl.tensor) -> tl.tensor:
    """Integers in the floats' order, with 33 bits so that they divide into three digits."""
    bits = values.to(tl.int32, bitcast=True)
    return ((bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) << 1) + (1 << 32)


@triton.jit
def _value_of(key: tl.tensor) -> tl.tensor:
    bits = (key - (1 << 32) >> 1).to(tl.int32)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _narrow(job: tl.tensor, scratch: tl.tensor, done: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """After `done` passes: the threshold's leading bits, and the weight wanted of the keys that have them."""
    record = scratch + _PEAKS + (done - 1) * _RECORD
    weights = tl.load(record + tl.arange(0, _BINS))
    prefix, wanted, total = tl.load(record + _BINS), tl.load(record + _BINS + 1), tl.sum(weights)
    if done % _PASSES == 1:
        top_k = tl.load(job + TOP_K)
        if (done == 1) & (top_k > 0):
            wanted = tl.minimum(top_k.to(tl.int64), total)
        else:
            share = load_float(job + TOP_P).to(tl.float64) * total.to(tl.float64)
            wanted = tl.maximum(tl.ceil(share).to(tl.int64), 1)
    above = total - tl.cumsum(weights, 0)
    short = above < wanted
    digit = _BINS - tl.sum(short.to(tl.int32))
    return (prefix << _BITS) + digit, wanted - tl.max(tl.where(short, above, 0))


@triton.jit(do_not_specialize=["stride", "width", "scratch_stride"])
def _find_peaks(
    jobs: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    penalised: tl.tensor,
    scratch: tl.tensor,
    scratch_stride: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    job = jobs + index * JOB_WORDS
    if (tl.load(job + FILTERS) > 0) | (load_float(job + MIN_P_GAP) < INFINITY):
        tokens = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
        values = load_chunk(job, tokens, jobs, logits, stride, width, penalised)
        peaks = _key_of(tl.max(tl.reshape(values, (CHUNK // _PEAKS, _PEAKS)), 0))
        tl.atomic_max(scratch + index * scratch_stride + tl.arange(0, _PEAKS), peaks, sem="relaxed")


@triton.jit(do_not_specialize=["stride", "width", "scratch_stride", "done"])
def _add_weights(
    jobs: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    penalised: tl.tensor,
    scratch: tl.tensor,
    scratch_stride: tl.tensor,
    done: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    job = jobs + index * JOB_WORDS
    if done >= tl.load(job + FILTERS) * _PASSES:
        return
    scratch += index * scratch_stride
    record = scratch + _PEAKS + done * _RECORD
    tokens = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    values = load_chunk(job, tokens, jobs, logits, stride, width, penalised)
    peaks = tl.load(scratch + tl.arange(0, _PEAKS))
    most, top_k = _value_of(tl.max(peaks)), tl.load(job + TOP_K)
    counting = (done < _PASSES) & (top_k > 0)
    if counting:
        weights = (values > -INFINITY).to(tl.int64)
    else:
        weights = (tl.exp((values - most) * load_float(job + SHARPNESS)) * _UNIT).to(tl.int64)
    digits = _key_of(values) >> (_PASSES - 1 - done % _PASSES) * _BITS

    if done % _PASSES > 0:
        # A dropped token may share the prefix. It lies below the threshold, so it cannot move it.
        prefix, wanted = _narrow(job, scratch, done)
        if tl.program_id(1) == 0:
            tl.store(record + _BINS, prefix)
            tl.store(record + _BINS + 1, wanted)
        added = digits >> _BITS == prefix
    else:
        # A filter's first pass leaves out what is surely below the threshold. Otherwise every token would
        # queue for the same few bins.
        least = most - load_float(job + MIN_P_GAP)
        if done > 0:
            key, _ = _narrow(job, scratch, done)
            least = _value_of(key)
        added = values >= least
        if counting:
            if top_k <= _PEAKS:
                added &= values >= _value_of(tl.min(peaks))
        else:
            # Light tokens together weigh less than top-p drops. Their sum goes in bin 0, below any logit.
            slight = (1 - load_float(job + TOP_P)) * (_UNIT / 2) / width
            heavy = weights >= slight.to(tl.int64)
            tl.atomic_add(record, tl.sum(tl.where(added & ~heavy, weights, 0)), sem="relaxed")
            added &= heavy
    tl.atomic_add(record + (digits & _BINS - 1), weights, added & (weights > 0), sem="relaxed")
