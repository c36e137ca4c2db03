"""Requests fail over between released and current verifiers only if their fingerprints are equal."""

import runpy

import pytest
import torch

from paceline_engine import kernels
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.parallel.config import ParallelConfig
from paceline_verifier.fingerprint import fingerprint
from tests.engine.running import load, small_settings

NOT_BUILT = "the kernels were not built: install a C compiler, then reinstall Paceline"
OLD_PROCESSOR = "this processor has neither AVX2 nor NEON"


@pytest.fixture(scope="module")
def released_fingerprint(release, tmp_path_factory):
    """The release's function, which takes a backend's description."""
    source = (release / "verifier/paceline_verifier/fingerprint.py").read_text()
    for old, new in {"checkpoint": "loading.checkpoint", "noise": "sampling.noise"}.items():
        source = source.replace(f"paceline_engine.{old} ", f"paceline_engine.{new} ")
    (file := tmp_path_factory.mktemp("released") / "fingerprint.py").write_text(source)
    return runpy.run_path(str(file))["fingerprint"]


@pytest.mark.parametrize(
    ("name", "quantization", "unavailable", "device", "ranks", "description"),
    [
        ("fused", "auto", None, "cpu", (1, 1), "fused avx2 kernels, float32 weights, 1 threads"),
        ("fused", "int4", None, "cpu", (2, 3), "fused neon kernels, int4 weights, 8 threads, -tp 2 -pp 3"),
        ("packed", "int8", None, "cpu", (1, 1), "packed avx512 kernels, int8 weights, 16 threads"),
        ("reference", "auto", None, "cuda:1", (1, 2), "torch on cuda:1, float32 weights, -tp 1 -pp 2"),
        *(
            (None, "auto", reason, "cpu", (1, 1), f"the slower torch path, because {reason}; float32 weights")
            for reason in (NOT_BUILT, OLD_PROCESSOR)
        ),
    ],
)
def test_the_fingerprint_is_the_releases(
    tiny, monkeypatch, released_fingerprint, name, quantization, unavailable, device, ranks, description
):
    if unavailable:
        monkeypatch.setattr(kernels, "unavailable", unavailable)
    flags = {
        "quantization": quantization,
        "activation_dtype": "auto" if quantization == "auto" else "float32",
    }
    backend = load(tiny(), name, **flags).backend
    backend.device, backend.group.parallel = torch.device(device), ParallelConfig(*ranks)
    settings = small_settings(**flags)
    checkpoint = Checkpoint(tiny(), settings)
    expected = released_fingerprint(checkpoint, settings, description)
    assert fingerprint(checkpoint, settings, backend) == expected


@pytest.mark.parametrize("backend", ["fused", "packed"])
@pytest.mark.parametrize("weights", [{"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_rounded_activations_change_the_fingerprint_and_compression_does_not(tiny, backend, weights):
    def of(**flags):
        settings = small_settings(**weights, **flags)
        loaded = load(tiny(), backend, **weights, **flags)
        return fingerprint(Checkpoint(tiny(), settings), settings, loaded.backend)

    assert of() == of(weight_compression="on") != of(activation_dtype="float32")
