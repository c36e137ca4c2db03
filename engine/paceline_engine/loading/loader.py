"""From a checkpoint to a runner: checks that the model can be served, then loads this rank's share."""

import gc
import hashlib
import json
import logging
from dataclasses import dataclass
from importlib import import_module
from typing import NoReturn

import torch

from paceline_engine import host_limits, kernels
from paceline_engine.backends.base import Backend
from paceline_engine.backends.cpu.backend import CpuBackend
from paceline_engine.backends.reference.backend import ReferenceBackend
from paceline_engine.batch import Forward
from paceline_engine.cache.pool import KVPool
from paceline_engine.cache.sizing import size_cache
from paceline_engine.devices import choose_device, make_current, memory_budget
from paceline_engine.errors import BackendFailed, ModelError
from paceline_engine.head_runner import HeadRunner
from paceline_engine.loading import weight_estimate
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.context import context_length, frequency_length
from paceline_engine.loading.gguf.file import GgufFile
from paceline_engine.loading.gguf.stored import FLOAT_TYPES
from paceline_engine.loading.heads.loader import load_head
from paceline_engine.loading.heads.reading import HeadReader
from paceline_engine.loading.heads.rehearsal import rehearse_head
from paceline_engine.loading.precision import Precision
from paceline_engine.loading.skeleton import skeleton_of
from paceline_engine.loading.weights import read_model
from paceline_engine.models.families import family_of
from paceline_engine.models.projections import quantize_on_load
from paceline_engine.parallel.group import Group
from paceline_engine.parallel.sharding import cut
from paceline_engine.parallel.stepping import ParallelForward
from paceline_engine.quant.ggml_conversion import KEPT_ON_GPU
from paceline_engine.runner import Runner
from paceline_engine.settings import EngineSettings, HeadSettings

log = logging.getLogger(__name__)

_FALLING_BACK = "%s; serving on the slower reference backend"


@dataclass(frozen=True)
class _Share:
    """One rank's part of a loaded model."""

    forward: Forward
    pool: KVPool
    context: int
    backend: Backend
    head: HeadRunner | None


def load_runner(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    *,
    draft: bool = False,
    group: Group | None = None,
    head: HeadSettings | None = None,
) -> Runner:
    """With several ranks, only rank 0 calls this. Without `head`, not even the model's own is loaded."""
    group, vocabulary = group or Group(), checkpoint.vocabulary
    heads = HeadReader(checkpoint, settings, head) if head else None
    try:
        share = _load(checkpoint, settings, draft, group, heads)
        rows = checkpoint.config.get_text_config().vocab_size
        forward = share.forward if group.parallel.ranks == 1 else ParallelForward(share.forward, group, rows)
        return Runner(forward, share.pool, vocabulary, rows, share.context, share.backend, share.head)
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f"cannot serve {checkpoint.name}: the GPU has no room for its KV cache and graphs; "
            "lower --kv-cache-memory-bytes or --gpu-memory-utilization"
        ) from error


def follow_steps(name: str, settings: EngineSettings, group: Group) -> NoReturn:
    """The main loop of the other ranks. They wait for rank 0 first, so that only it reports a bad model."""
    group.join()
    checkpoint = Checkpoint(name, settings)
    share = _load(checkpoint, settings, False, group)
    forward = ParallelForward(share.forward, group, checkpoint.config.get_text_config().vocab_size)
    forward.attach(share.pool)
    forward.follow()


def _load(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    draft: bool,
    group: Group,
    heads: HeadReader | None = None,
) -> _Share:
    device = choose_device(settings.device, group.parallel.local_rank, group.parallel.local_ranks)
    make_current(device)
    backend = _choose_backend(settings, device, group)
    plan = _plan(checkpoint, settings, draft, backend)
    if heads:
        heads.check(skeleton_of(checkpoint, settings))
    group.join()
    _check_agreement(checkpoint, settings, backend)
    group.use(device)
    try:
        return _load_on(backend, checkpoint, settings, *plan, heads)
    except BackendFailed as error:
        log.warning(_FALLING_BACK, f"the {backend.name} backend cannot run {checkpoint.name}: {error}")
        log.debug("the backend's failure", exc_info=True)
    backend = ReferenceBackend(device, group, backend.rank_threads)
    gc.collect()  # frees the other backend's weights
    return _load_on(backend, checkpoint, settings, *_plan(checkpoint, settings, draft, backend), heads)


def _load_on(
    backend: Backend,
    checkpoint: Checkpoint,
    settings: EngineSettings,
    precision: Precision,
    context: int,
    heads: HeadReader | None = None,
) -> _Share:
    device, group, parallel = backend.device, backend.group, backend.group.parallel
    torch.set_num_threads(backend.rank_threads)
    log.info("loading %s", checkpoint.name)
    if precision.gguf and not backend.keeps_blocks:
        _warn_of_widening(checkpoint.name, precision.gguf.file)
    model = read_model(checkpoint, settings, precision.scheme)
    dtype = model.dtype  # transformers reads it from a parameter, and `cut` may leave none
    backend.weight_format = precision.weight_format(dtype)
    kv_dtype, rows = precision.kv_dtype(dtype, device), checkpoint.config.get_text_config().vocab_size
    read, head = heads and heads.read(model), None
    taps = sorted(set(read.head.taps)) if read else []
    with group.in_step():
        backend.taps = group.broadcast(taps) if parallel.ranks > 1 else taps
    with checkpoint.reading("weights"):
        if precision.online_format:
            quantize_on_load(model, precision.online_format)
        cut(model, parallel)
        forward = backend.build(model, dtype)
        # Listed families are tested, and in 16 bits some would fail the check: their plain attention
        # overflows, or rounding changes their choice of experts.
        # A model whose mixers were replaced has no passes of its own to compare with.
        modules, family = backend.modules, family_of(model)
        checkable = parallel.ranks == 1 and not family.mixers
        exact = modules and modules.activations == torch.float32 and not backend.rounds_inputs
        if modules and checkable and (exact or not family.model_types):
            modules.self_check()
        del model
        gc.collect()  # unmaps the checkpoint before free memory is measured
        working_bytes = backend.rehearse(kv_dtype, context, checkpoint.vocabulary.usable_size(rows), rows)
    if heads and read:
        with heads.guarding():
            free = memory_budget(device, settings, 1, working_bytes).free_bytes
            head, working_bytes = _rehearsed(
                load_head(read, heads.settings, backend, forward, free), working_bytes, kv_dtype, settings
            )
        del read
        gc.collect()
    with checkpoint.reading("weights"):
        group.all_reduce_min(0)  # a barrier, so that the host's other ranks have unmapped their files too
        memory = memory_budget(device, settings, parallel.local_ranks, working_bytes)
        specs = forward.cache_specs
        paged = [*specs, *head.modules.page_specs] if head else specs
        try:
            pages, side, context = size_cache(
                paged, kv_dtype, context, memory, settings, group.all_reduce_min
            )
        except ModelError as error:
            if head and heads and not heads.settings.required:
                raise ModelError(f"{error}, or leave out the MTP head with --no-mtp") from error
            raise

    ranks = f", -tp {parallel.tp_size} -pp {parallel.pp_size}" if parallel.ranks > 1 else ""
    backend.description = backend.start() + ranks
    counts = {"KV pages": pages, "sliding-window pages": side.sliding_pages, "recurrent states": side.states}
    cache = " and ".join(f"{count} {name}" for name, count in counts.items() if count)
    log.info("loaded %s: %s; context %d; %s", checkpoint.name, backend.description, context, cache)
    head = _attached(head, heads, pages, kv_dtype, settings) if head and heads else None
    return _Share(forward, backend.new_pool(specs, pages, kv_dtype, side), context, backend, head)


def _warn_of_widening(name: str, file: GgufFile) -> None:
    kinds = {each.kind for each in file.tensors.values()} - {*FLOAT_TYPES, *KEPT_ON_GPU}
    if kinds:
        log.warning(
            "a GPU has no kernels for the %s weights of %s, so they are widened to the activations' type",
            " and ".join(sorted(kinds)),
            name,
        )


def _rehearsed(
    head: HeadRunner, working_bytes: int | None, kv_dtype: torch.dtype, settings: EngineSettings
) -> tuple[HeadRunner, int | None]:
    """A backend that has measured the target's steps gets the head's added."""
    return head, None if working_bytes is None else working_bytes + rehearse_head(head, kv_dtype, settings)


def _attached(
    head: HeadRunner, heads: HeadReader, pages: int, kv_dtype: torch.dtype, settings: EngineSettings
) -> HeadRunner | None:
    with heads.guarding():
        head.attach(pages, kv_dtype, settings.max_num_seqs)
        log.info("drafting with the head %s", head.name)
        return head
    return None


def _plan(
    checkpoint: Checkpoint, settings: EngineSettings, draft: bool, backend: Backend
) -> tuple[Precision, int]:
    """The precision and the longest context. Refuses what cannot work, before any weight is fetched."""
    device, parallel, skeleton = backend.device, backend.group.parallel, skeleton_of(checkpoint, settings)
    with checkpoint.reading("config"):
        context = context_length(checkpoint.config.get_text_config(), settings.max_model_len)
        precision = Precision.of(checkpoint, settings, int8_by_default=draft and backend.int8_drafts)
        backend.draft = draft
        backend.in_experts, backend.experts_used = weight_estimate.expert_share(skeleton)
        cut(skeleton, parallel)  # in place, so `read_model`, which needs the whole shapes, builds its own
        memory = memory_budget(device, settings, parallel.local_ranks)
        weight_estimate.check_fit(skeleton, precision, memory, backend)
    return precision, context


def _choose_backend(settings: EngineSettings, device: torch.device, group: Group) -> Backend:
    threads = settings.threads or max(1, host_limits.usable_cores() // group.parallel.busy_local_ranks)
    if settings.backend == "cuda" or (settings.backend == "auto" and device.type == "cuda"):
        if not (lacking := _lacking_for_cuda(device)):
            from paceline_engine.backends.cuda.backend import CudaBackend  # it imports Triton

            return CudaBackend(device, group, threads, settings)
        log.warning(_FALLING_BACK, f"the cuda backend needs {lacking}")
        return ReferenceBackend(device, group, threads)
    if settings.backend == "reference" or device.type != "cpu" or kernels.unavailable:
        return ReferenceBackend(device, group, threads)
    return CpuBackend(device, group, threads, settings)


def _lacking_for_cuda(device: torch.device) -> str:
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)):
        return "an NVIDIA GPU of sm_80 or newer"
    try:
        import_module("triton")
    except ImportError as error:
        return f"Triton, which torch's CUDA build for Linux brings ({error})"
    return ""


def _check_agreement(checkpoint: Checkpoint, settings: EngineSettings, backend: Backend) -> None:
    """Ranks on other hosts may have been started with another model or other flags."""
    group = backend.group
    precision = settings.dtype, settings.activation_dtype, settings.quantization, settings.kv_cache_dtype
    # On GPUs, the ranks capture and check the same steps together.
    steps = (settings.enforce_eager, settings.max_num_batched_tokens) if backend.name == "cuda" else ()
    flags = *precision, *steps, group.parallel.tp_size, backend.device.type, backend.name
    rope = frequency_length(checkpoint.config.get_text_config(), settings.max_model_len)
    digest = hashlib.sha256(
        json.dumps([checkpoint.config_fields, rope, flags], sort_keys=True).encode()
    ).digest()
    mine = int.from_bytes(digest[:7])
    if group.all_reduce_min(mine, -mine) != [mine, -mine]:
        raise ModelError(
            "the ranks differ in their model, --device, --dtype, --activation-dtype, --quantization, "
            "--kv-cache-dtype, --hf-overrides, -tp, --backend or kernels, with scaled RoPE in "
            "--max-model-len, or on GPUs in --enforce-eager or --max-num-batched-tokens"
        )
