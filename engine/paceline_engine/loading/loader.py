"""From a checkpoint to a runner: checks that the model can be served, then loads this rank's share."""

import gc
import hashlib
import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from paceline_engine import host_limits, kernels
from paceline_engine.backends.cpu.fused import FusedForward, can_fuse
from paceline_engine.backends.cpu.packing import Packer
from paceline_engine.backends.transformers_forward import TransformersForward
from paceline_engine.cache.pool import KVPool
from paceline_engine.cache.sizing import context_length, size_pool
from paceline_engine.devices import choose_device, has_kernels, make_current, room_on
from paceline_engine.errors import ModelError
from paceline_engine.loading import self_check, weight_estimate
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.precision import Precision
from paceline_engine.loading.skeleton import skeleton_of
from paceline_engine.loading.weights import read_model
from paceline_engine.models.projections import quantize_on_load
from paceline_engine.parallel.config import ParallelConfig
from paceline_engine.parallel.group import Group
from paceline_engine.parallel.sharding import cut, is_tested
from paceline_engine.parallel.stepping import ParallelForward
from paceline_engine.quant.weight import Unstackable
from paceline_engine.runner import Backend, Forward, Runner
from paceline_engine.settings import EngineSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Plan:
    """What is known before any weight is fetched."""

    device: torch.device
    precision: Precision
    context: int  # at most; the pool may hold less
    experts: tuple[float, float]  # see weight_estimate.expert_share


@dataclass(frozen=True)
class _Share:
    """One rank's part of a loaded model."""

    forward: Forward
    pool: KVPool
    context: int
    backend: Backend


def load_runner(
    checkpoint: Checkpoint, settings: EngineSettings, *, draft: bool = False, group: Group | None = None
) -> Runner:
    """With a group, for its rank 0."""
    group, vocabulary = group or Group(), checkpoint.vocabulary
    share, rows = _load(checkpoint, settings, draft, group), checkpoint.config.get_text_config().vocab_size
    forward = share.forward if group.parallel.ranks == 1 else ParallelForward(share.forward, group, rows)
    return Runner(forward, share.pool, vocabulary, rows, share.context, share.backend)


def follow_steps(name: str, settings: EngineSettings, group: Group) -> NoReturn:
    """All that the other ranks do. They wait for rank 0 first, so that it alone reports what cannot work."""
    group.join()
    checkpoint = Checkpoint(name, settings)
    share = _load(checkpoint, settings, False, group)
    forward = ParallelForward(share.forward, group, checkpoint.config.get_text_config().vocab_size)
    forward.attach(share.pool)
    forward.follow()


def _load(checkpoint: Checkpoint, settings: EngineSettings, draft: bool, group: Group) -> _Share:
    plan = _checked_plan(checkpoint, settings, draft, group.parallel)
    parallel, device, precision = group.parallel, plan.device, plan.precision
    group.join()
    _check_agreement(checkpoint, settings, device, group)
    group.use(device)
    # A host's stages mostly take turns, and its shards work at once.
    at_once = min(parallel.tp_size, parallel.local_ranks)
    threads = settings.threads or max(1, host_limits.usable_cores() // at_once)
    torch.set_num_threads(threads)

    log.info("loading %s", checkpoint.name)
    model = read_model(checkpoint, settings, precision.scheme)
    dtype = model.dtype
    kv_dtype = precision.kv_dtype(dtype, device)
    with checkpoint.reading("weights"):
        if precision.online_format:
            quantize_on_load(model, precision.online_format)
        cut(model, parallel)
        forward = _forward(model, device, group)
        del model
        gc.collect()  # closes the checkpoint's mapping before memory is measured
        group.all_reduce_min(0)  # as have the host's other ranks
        room, page_bytes = room_on(device, settings, parallel), forward.kv_shape.page_bytes(kv_dtype)
        pages, context = group.all_reduce_min(*size_pool(plan.context, page_bytes, room, settings))

    description = _settle(forward, device, threads, precision.describe(dtype), parallel)
    log.info("loaded %s: %s; context %d; %d KV pages", checkpoint.name, description, context, pages)
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    tile_rows = kernels.native.TILE_ROWS if has_kernels(device) else 1
    backend = Backend(description, 1 if gpu else threads * at_once, gpu, *plan.experts, tile_rows)
    return _Share(forward, KVPool(forward.kv_shape, pages, kv_dtype, device), context, backend)


def _checked_plan(
    checkpoint: Checkpoint, settings: EngineSettings, draft: bool, parallel: ParallelConfig
) -> _Plan:
    """Refuses all that the config and the flags show cannot work. It needs no weights and no other rank."""
    device = choose_device(settings.device, parallel)
    make_current(device)
    skeleton = skeleton_of(checkpoint, settings)
    with checkpoint.reading("config"):
        context = context_length(checkpoint.config.get_text_config(), settings.max_model_len)
        precision = Precision.of(checkpoint, settings, cheap=draft and has_kernels(device))
        experts = weight_estimate.expert_share(skeleton)
        cut(skeleton, parallel)  # in place, so `read_model`, which needs the whole shapes, builds its own
        widened = device.type == "cpu" and not has_kernels(device)  # by torch
        weight_estimate.check_fit(skeleton, precision, room_on(device, settings, parallel), widened=widened)
    return _Plan(device, precision, context, experts)


def _check_agreement(
    checkpoint: Checkpoint, settings: EngineSettings, device: torch.device, group: Group
) -> None:
    """Ranks on other hosts have command lines of their own."""
    flags = (
        settings.dtype,
        settings.quantization,
        settings.kv_cache_dtype,
        group.parallel.tp_size,
        device.type,
        has_kernels(device),
    )
    digest = hashlib.sha256((checkpoint.folder / "config.json").read_bytes() + repr(flags).encode()).digest()
    mine = int.from_bytes(digest[:7])
    if group.all_reduce_min(mine, -mine) != [mine, -mine]:
        raise ModelError(
            "the ranks differ in their model, --device, --dtype, --quantization, "
            "--kv-cache-dtype, -tp or kernels"
        )


def _forward(model: Any, device: torch.device, group: Group) -> Forward:
    packed = has_kernels(device)
    if packed and can_fuse(model):
        fused = None
        with suppress(Unstackable):  # a layer's projections are quantised in different ways
            fused = FusedForward(model, Packer(), group)
        if group.all_reduce_min(fused is not None)[0] and fused:
            return fused
    forward = TransformersForward(model, device, Packer() if packed else None, group)
    exact = forward.activations == torch.float32
    # Only tested families can have more ranks. In 16 bits the gate would refuse some of them, whose plain
    # attention overflows or whose experts are chosen by a rounding.
    if group.parallel.ranks == 1 and (exact or not is_tested(model)):
        self_check.check_forward(forward, device)
    return forward


def _settle(
    forward: Forward, device: torch.device, threads: int, weights: str, parallel: ParallelConfig
) -> str:
    """Hands the threads to whatever will run the steps, and describes that."""
    ranks = f", -tp {parallel.tp_size} -pp {parallel.pp_size}" if parallel.ranks > 1 else ""
    if device.type == "cuda":
        return f"torch on {device}, {weights} weights{ranks}"
    if kernels.unavailable:
        return f"the slower torch path, because {kernels.unavailable}; {weights} weights{ranks}"
    # What is left to torch is too small to share out, and its idle threads would spin on our cores.
    torch.set_num_threads(1)
    threads = kernels.native.set_threads(threads)
    path = "fused" if isinstance(forward, FusedForward) else "packed"
    return f"{path} {kernels.native.variants()[0]} kernels, {weights} weights, {threads} threads{ranks}"
