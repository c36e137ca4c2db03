"""A hash of all that decides a verifier's tokens. Requests fail over only between equal fingerprints."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from paceline_engine import kernels
from paceline_engine.backends.base import Backend
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.context import frequency_length
from paceline_engine.sampling.noise import gumbel, noise_key
from paceline_engine.settings import EngineSettings

_BOOKKEEPING = ("transformers_version", "_name_or_path")
_READERS = 4


def fingerprint(checkpoint: Checkpoint, settings: EngineSettings, backend: Backend) -> str:
    """It does not depend on where the files are, or on the model's name."""
    files = checkpoint.weight_files()
    with checkpoint.reading("files"), ThreadPoolExecutor(_READERS) as readers:
        weights = list(readers.map(_sha256, files))
    parts = {
        "weights": weights,
        "config": {
            name: value for name, value in checkpoint.config_fields.items() if name not in _BOOKKEEPING
        },
        "tokenizer": [checkpoint.vocabulary.digest.hex(), sorted(checkpoint.vocabulary.added)],
        "precision": [settings.dtype, settings.quantization, settings.kv_cache_dtype],
        "backend": _arithmetic(backend),
        # A sample of the noise, so that a change to its generator changes the fingerprint by itself.
        "noise": gumbel(noise_key(1, 2, [3]), 4, 16).round(4).tolist(),
    }
    # Both are left out otherwise, so that the hash is that of released verifiers.
    if backend.rounds_inputs:
        parts["activations"] = "narrow"
    if length := frequency_length(checkpoint.config.get_text_config(), settings.max_model_len):
        parts["rope"] = length
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _arithmetic(backend: Backend) -> str:
    """The facts that change rounding. Threads, the instruction set and a GPU's index are not among them.

    Released verifiers hash these exact strings. Changing one stops failover between them and this version.
    """
    if backend.name != "reference":
        path = f"{backend.name} kernels,"
    elif backend.device.type != "cpu":
        path = f"torch on {backend.device.type},"
    else:
        reason = (kernels.unavailable or "it was chosen").replace("AVX2 ", "")  # as released verifiers do
        path = f"the slower torch path, because {reason};"
    parallel = backend.group.parallel
    ranks = f", -tp {parallel.tp_size} -pp {parallel.pp_size}" if parallel.ranks > 1 else ""
    return f"{path} {backend.weight_format} weights{ranks}"


def _sha256(path: Path) -> str:
    # The Hugging Face cache names each large file by its SHA-256, which saves reading it. That name may
    # itself be a link, into a store that names files by another hash, so links are followed one at a time.
    while path.is_symlink():
        path = path.parent / path.readlink()
        if path.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", path.name):
            return path.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
