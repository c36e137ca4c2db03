"""The estimate from a config, against the tensors in the checkpoint."""

import pytest
import torch
from safetensors.torch import load_file

from paceline_engine import kernels
from paceline_engine.errors import ModelError
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.skeleton import skeleton_of
from paceline_engine.loading.step_size import step_size
from paceline_engine.settings import EngineSettings
from tests.families import GEMMA_4_WITH_EVERYTHING
from tests.tiny import save_tiny

needs_kernels = pytest.mark.skipif(bool(kernels.unavailable), reason="the kernels were not built")


def size(folder, *, draft=False, device="cuda", **changes):
    settings = EngineSettings(device=device, **changes)
    checkpoint = Checkpoint(str(folder), settings)
    return step_size(checkpoint, skeleton_of(checkpoint, settings), settings, draft=draft)


def saved_bytes(folder, wanted):
    return sum(each.nbytes for name, each in load_file(f"{folder}/model.safetensors").items() if wanted(name))


def test_a_step_reads_the_output_head_but_not_the_embedding_tied_or_not(tmp_path):
    untied = save_tiny(tmp_path / "untied", dtype=torch.bfloat16, tie_word_embeddings=False)
    tied = save_tiny(tmp_path / "tied", dtype=torch.bfloat16, tie_word_embeddings=True)
    assert size(untied).weight_bytes == saved_bytes(untied, lambda name: "embed_tokens" not in name)
    assert size(tied).weight_bytes == saved_bytes(tied, lambda name: True) == size(untied).weight_bytes


def test_a_step_reads_only_the_chosen_experts_and_no_per_layer_embedding(tmp_path):
    folder = save_tiny(tmp_path, **GEMMA_4_WITH_EVERYTHING, tie_word_embeddings=False)
    experts = saved_bytes(folder, lambda name: ".experts." in name)
    others = saved_bytes(folder, lambda name: ".experts." not in name and "embed_tokens" not in name)
    assert size(folder).weight_bytes == pytest.approx(others + experts * 2 / 4, rel=0.001)


def test_a_quantised_checkpoint_counts_at_its_stored_size(request):
    folder = request.path.parents[1] / "checkpoints/llama-gptq"
    stored = saved_bytes(folder, lambda name: "g_idx" not in name)
    stored += 293 * 64 * 2  # the output head, which this file leaves out
    assert size(folder).weight_bytes == pytest.approx(stored, rel=0.05)
    assert size(folder).weight_format == "4-bit gptq"
    with pytest.raises(ModelError, match="it is quantised with gptq"):
        size(folder, quantization="int8")


@needs_kernels
@pytest.mark.parametrize(
    ("options", "weight_format", "bits"),
    [
        ({"device": "cpu"}, "16-bit", 16),
        ({"device": "cpu", "draft": True}, "int8", 8),
        ({"device": "cpu", "draft": True, "quantization": "none"}, "16-bit", 16),
        ({"device": "cpu", "draft": True, "backend": "reference"}, "32-bit", 32),
        ({"device": "cuda:7", "draft": True}, "16-bit", 16),
        ({"device": "cuda", "dtype": "float32"}, "32-bit", 32),
    ],
)
def test_the_format_is_the_one_that_loading_would_choose(tiny, options, weight_format, bits):
    folder = tiny(dtype=torch.bfloat16, tie_word_embeddings=True)
    found = size(folder, **options)
    assert found.weight_format == weight_format
    assert found.weight_bytes == pytest.approx(saved_bytes(folder, lambda name: True) * bits / 16, rel=0.06)


def test_an_unknown_device_is_refused(tiny):
    with pytest.raises(ModelError, match="--device must be"):
        size(tiny(), device="tpu")
