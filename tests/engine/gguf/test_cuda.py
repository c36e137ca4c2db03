"""GGUF's blocks on the CUDA backend, which has no kernels for them."""

import numpy as np
import pytest
import torch

from paceline_engine.quant.ggml import BlockWeight
from paceline_engine.quant.ggml_conversion import without_blocks
from paceline_engine.quant.weight import QuantizedWeight
from tests.engine.cuda.conftest import device, on_cuda  # noqa: F401
from tests.engine.gguf.logits import TOKENS, UNROUNDED, assert_logits_of
from tests.engine.gguf.writing import encoded
from tests.engine.running import load


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("wanted", [slice(None), slice(40, 72), torch.arange(128).roll(16)])
def test_simple_blocks_are_converted_exactly(kind, wanted):
    values = np.random.default_rng(0).standard_normal((8, 128), np.float32)
    weight = BlockWeight(kind, torch.from_numpy(encoded(values, kind))).columns(wanted)
    kept = without_blocks(weight, torch.bfloat16)
    assert isinstance(kept, QuantizedWeight)
    assert torch.equal(kept.dense(), weight.dense())


@pytest.mark.triton
@pytest.mark.parametrize(("kind", "widened"), [("Q4_0", []), ("mixed", ["Q4_K and Q5_K and Q6_K"])])
def test_other_blocks_are_widened_with_a_warning(converted, on_cuda, monkeypatch, caplog, kind, widened):  # noqa: F811
    pytest.importorskip("triton")
    monkeypatch.setattr("paceline_engine.backends.cuda.self_check.row_errors", lambda *arguments: {})
    made = converted("llama3", kind)
    runner = load(made.path, dtype="float32", **UNROUNDED | on_cuda)
    assert_logits_of(made.model, runner, tokens=TOKENS[:12])
    warnings = [each for each in caplog.messages if "widened" in each]
    assert [each.split("for the ")[1].split(" weights")[0] for each in warnings] == widened
