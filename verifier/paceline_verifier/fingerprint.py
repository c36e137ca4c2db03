"""Names what a verifier computes. An answer moves only between verifiers with the same fingerprint."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.sampling.noise import gumbel, noise_key
from paceline_engine.settings import EngineSettings

# The parts of a backend's description that change no token: threads, instruction set, a GPU's number.
_IMMATERIAL = re.compile(r",? \d+ threads?\b|\b(?:avx512|avx2|neon) |(?<=cuda):\d+", re.IGNORECASE)
_BOOKKEEPING = ("transformers_version", "_name_or_path")
_READERS = 4


def fingerprint(checkpoint: Checkpoint, settings: EngineSettings, backend: str) -> str:
    """It does not depend on where the files are, or on the model's name."""
    files = checkpoint.weight_files()
    with checkpoint.reading("files"), ThreadPoolExecutor(_READERS) as readers:
        weights = list(readers.map(_sha256, files))
        config = json.loads((checkpoint.folder / "config.json").read_bytes())
    parts = {
        "weights": weights,
        "config": {name: value for name, value in config.items() if name not in _BOOKKEEPING},
        "tokenizer": [checkpoint.vocabulary.digest.hex(), sorted(checkpoint.vocabulary.added)],
        "precision": [settings.dtype, settings.quantization, settings.kv_cache_dtype],
        "backend": _IMMATERIAL.sub("", backend),
        # A sample stands for the version, so that nobody can forget to raise one.
        "noise": gumbel(noise_key(1, 2, [3]), 4, 16).round(4).tolist(),
    }
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _sha256(path: Path) -> str:
    blob = path.resolve()
    # The Hugging Face cache names each large file by its SHA-256, which saves reading it.
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
