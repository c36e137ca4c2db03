"""From a checkpoint to a runner: chooses the device, the kernels and the size of the KV pool."""

import gc
import logging
import re

import torch
from transformers import PreTrainedModel

from paceline_engine import gate, host, kernels
from paceline_engine.checkpoint import Checkpoint
from paceline_engine.errors import ModelError
from paceline_engine.fused import FusedForward, can_fuse
from paceline_engine.general import GeneralForward
from paceline_engine.kv import KVPool
from paceline_engine.packing import Packer
from paceline_engine.runner import Backend, Forward, Runner
from paceline_engine.settings import EngineSettings
from paceline_engine.sizing import context_length, size_pool
from paceline_engine.weights import read_model

log = logging.getLogger(__name__)


def load_runner(checkpoint: Checkpoint, settings: EngineSettings, *, draft: bool = False) -> Runner:
    device = _device(settings.device)
    packed = device.type == "cpu" and not kernels.unavailable
    int8 = settings.quantization == "int8" or (settings.quantization == "auto" and draft and packed)
    if int8 and not packed:
        raise ModelError(
            f"--quantization int8 needs the native CPU kernels ({kernels.unavailable or 'not on a GPU'})"
        )
    config, vocabulary = checkpoint.config.get_text_config(), checkpoint.vocabulary
    with checkpoint.reading("config"):
        context = context_length(config, settings.max_model_len)
    threads = settings.threads or host.usable_cores()
    torch.set_num_threads(threads)

    log.info("loading %s", checkpoint.name)
    model = read_model(checkpoint, settings)
    dtype = model.dtype
    kv_dtype = _kv_dtype(settings, dtype, device)
    with checkpoint.reading("weights"):
        forward = _forward(model, device, Packer(int8) if packed else None)
        del model
        gc.collect()  # closes the checkpoint's mapping before memory is measured
        free = host.free_memory() if device.type == "cpu" else torch.cuda.mem_get_info(device)[0]
        pages, context = size_pool(context, forward.kv_shape.page_bytes(kv_dtype), free, settings)

    backend = _settle(forward, device, threads, "int8" if int8 else str(dtype).removeprefix("torch."))
    pool = KVPool(forward.kv_shape, pages, kv_dtype, device)
    log.info("loaded %s: %s; context %d; %d KV pages", checkpoint.name, backend.description, context, pages)
    return Runner(forward, pool, vocabulary, config.vocab_size, context, backend)


def _settle(forward: Forward, device: torch.device, threads: int, weights: str) -> Backend:
    """Hands the threads to whatever will run the steps."""
    if device.type == "cuda":
        return Backend(
            f"torch on {device}, {weights} weights", 1, str(torch.cuda.get_device_properties(device).uuid)
        )
    if kernels.unavailable:
        return Backend(f"the slower torch path, because {kernels.unavailable}", threads)
    # What is left to torch is too small to share out, and its idle threads would spin on our cores.
    torch.set_num_threads(1)
    threads = kernels.native.set_threads(threads)
    path = "fused" if isinstance(forward, FusedForward) else "packed"
    return Backend(
        f"{path} {kernels.native.variants()[0]} kernels, {weights} weights, {threads} threads", threads
    )


def _forward(model: PreTrainedModel, device: torch.device, packer: Packer | None) -> Forward:
    if packer and can_fuse(model):
        return FusedForward(model, packer)
    activations = torch.float32 if device.type == "cpu" else model.dtype
    forward = GeneralForward(model, device, packer)
    forward.attach(KVPool(forward.kv_shape, gate.GATE_PAGES, activations, device))
    gate.check_forward(forward, tolerance=1e-3 if activations == torch.float32 else 5e-2)
    return forward


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]*))?", name):
        raise ModelError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ModelError(f"--device {name}: torch sees {torch.cuda.device_count()} GPUs; use --device cpu")
    return torch.device(name)


def _kv_dtype(settings: EngineSettings, weights: torch.dtype, device: torch.device) -> torch.dtype:
    if settings.kv_cache_dtype != "auto":
        return torch.float32 if settings.kv_cache_dtype == "float32" else torch.float16
    # On the CPU, fp16 costs what bf16 does and errs a tenth as much in logprobs.
    return torch.float16 if device.type == "cpu" and weights != torch.float32 else weights
