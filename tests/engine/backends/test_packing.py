from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from paceline_engine.backends.cpu.modules import PackedLinear
from paceline_engine.backends.cpu.packing import Packer
from paceline_engine.models.projections import insert_placeholders
from paceline_engine.quant.weight import QuantizedWeight, quantise, stacked
from tests.engine.running import assert_close, assert_same_bits

FORMATS = [torch.float32, torch.float16, torch.bfloat16, torch.int8]
SHAPES = [(1, 1), (1, 257), (7, 13), (31, 33), (32, 127), (33, 128), (63, 129), (64, 64), (65, 1), (521, 263)]
ROWS = [*range(15), 31, 95, 96, 97, 193, 200]


def exact_weight(outputs, inputs, dtype):
    """A weight that the format holds without rounding."""
    torch.manual_seed(outputs * inputs)
    if dtype != torch.int8:
        return torch.randn(outputs, inputs).to(dtype)
    levels = torch.randint(-127, 128, (outputs, inputs)).float()
    levels[:, ::128] = 127
    scales = 2.0 ** torch.randint(-9, -5, (outputs, inputs))[:, ::128]
    return levels * scales.repeat_interleave(128, dim=1)[:, :inputs]


def exact_input(rows, inputs, dtype):
    """An input that the format's arithmetic takes without rounding."""
    if dtype != torch.int8:
        return torch.randn(rows, inputs)
    levels = torch.randint(-32767, 32768, (rows, inputs)).float()
    levels[:, ::128] = 32767
    return levels * 2.0 ** torch.randint(-16, -12, (rows, 1))


def pack(weight, dtype, bias=None):
    return Packer().pack(quantise(weight, "int8") if dtype == torch.int8 else weight, bias)


def product(native, matrix, x, outputs, *norm):
    out = np.full((len(x), outputs), np.nan, dtype=np.float32)
    native.linear(matrix, x.numpy(), out, *norm)
    return out


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_a_product_of_any_shape_matches_float64(native, variant, dtype, biased):
    native.set_threads(3)
    for outputs, inputs in SHAPES:
        weight = exact_weight(outputs, inputs, dtype).clone()
        bias = torch.randn(outputs) if biased else None
        matrix, x = pack(weight, dtype, bias), exact_input(max(ROWS), inputs, dtype)
        expected = (x.double() @ weight.double().T + (bias if biased else 0)).numpy()
        for rows in ROWS:
            actual = product(native, matrix, x[:rows], outputs)
            np.testing.assert_allclose(actual, expected[:rows], rtol=0, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_a_row_has_the_same_bits_in_any_company_on_any_variant(native, dtype):
    matrix = pack(exact_weight(131, 300, dtype), dtype, torch.randn(131))
    x, norm = torch.randn(200, 300), (torch.randn(300).numpy(), 1e-5)
    alone = np.concatenate([product(native, matrix, row[None], 131, *norm) for row in x])
    for threads, name in enumerate(native.variants(), start=2):
        native.use_variant(name)
        native.set_threads(threads)
        for rows in ROWS:
            assert_same_bits(product(native, matrix, x[:rows], 131, *norm), alone[:rows])


def test_a_norm_is_applied_before_the_product(native, variant):
    weight, scale, x = exact_weight(9, 150, torch.float32), torch.randn(150), torch.randn(5, 150)
    expected = torch.rms_norm(x.double(), [150], scale.double(), 0.5) @ weight.double().T
    assert_close(product(native, Packer().pack(weight), x, 9, scale.numpy(), 0.5), expected.numpy(), 2e-6)


def test_int8_is_off_by_at_most_half_a_step_and_keeps_a_zero_row(native, variant):
    weight = exact_weight(70, 256, torch.float32)
    weight[3] = 0
    weight[4, :128] *= 1000
    stored = product(native, pack(weight, torch.int8), torch.eye(256), 70).T
    steps = weight.view(70, 2, 128).abs().amax(dim=2).repeat_interleave(128, dim=1) / 127
    assert (np.abs(stored - weight.numpy()) <= steps.numpy() * 0.5001).all()


def test_int8_rounds_an_input_to_16_bits_of_its_chunk_and_cannot_overflow(native, variant):
    x = torch.randn(3, 256) * torch.tensor([1e-3, 1e3]).repeat_interleave(128)
    seen = product(native, pack(torch.eye(256), torch.int8), x, 256)
    steps = x.view(3, 2, 128).abs().amax(dim=2).repeat_interleave(128, dim=1) / 32767
    assert (np.abs(seen - x.numpy()) <= steps.numpy() * 0.51).all()
    ones = pack(torch.ones(1, 256), torch.int8)
    assert product(native, ones, -torch.ones(1, 256), 1) == pytest.approx(-256)
    assert not np.isfinite(product(native, ones, torch.full((1, 256), torch.nan), 1))


@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(37, 70), lambda: Conv1D(70, 37)], ids=["Linear", "Conv1D"]
)
@torch.no_grad()
def test_a_packed_linear_stands_in_for_the_module(variant, make):
    torch.manual_seed(0)
    module, x = make(), torch.randn(2, 3, 37)
    module.bias.normal_()
    insert_placeholders(holder := nn.Sequential(module))
    assert_close(PackedLinear(holder[0], Packer())(x).numpy(), module(x).numpy(), 2e-6)


def random_coded(kind, outputs, inputs, size, *, zeros, shuffled):
    torch.manual_seed(inputs + size)
    codes = torch.randint(16 if "4" in kind else 256, (outputs, inputs), dtype=torch.uint8)
    if kind == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    groups = torch.arange(inputs) // size
    shape = outputs, int(groups[-1]) + 1
    low, high = (0, 16) if kind == "int4" else (-128, 128)
    return QuantizedWeight(
        kind,
        codes,
        torch.randn(shape).half().float(),
        groups[torch.randperm(inputs)] if shuffled else groups,
        torch.randint(low, high, shape, dtype=torch.int8) if zeros else None,
    )


@pytest.mark.parametrize("shuffled", [False, True], ids=["in order", "act-order"])
@pytest.mark.parametrize(
    ("kind", "zeros"),
    [("int8", False), ("int8", True), ("int4", False), ("int4", True), ("fp8", False), ("fp4", False)],
)
def test_every_code_in_groups_of_any_size_gives_the_product_of_its_values(native, kind, zeros, shuffled):
    for (outputs, inputs), size in zip(
        SHAPES * 2, [128, 32, 8, 5, 64, 16, 1000, 20, 1, 256, 96] * 2, strict=False
    ):
        weight = random_coded(kind, outputs, inputs, size, zeros=zeros, shuffled=shuffled)
        matrix, x = Packer().pack(weight), torch.randn(15, inputs)
        whole = product(native, matrix, x, outputs)
        # The integer formats round their inputs to 16 bits.
        assert_close(whole, (x.double() @ weight.dense().double().T).numpy(), 2e-6 if kind == "fp8" else 1e-4)
        for name in native.variants():
            native.use_variant(name)
            for rows in range(1, 8):
                assert_same_bits(product(native, matrix, x[:rows], outputs), whole[:rows])


def random_mxfp4(outputs, inputs, size=32, exponents=(-9, 0), *, shuffled=False):
    weight = random_coded("fp4", outputs, inputs, size, zeros=False, shuffled=shuffled)
    return replace(weight, scales=(2.0 ** torch.randint(*exponents, weight.scales.shape).double()).float())


@pytest.mark.parametrize("exponents", [(-9, 0), (-127, -123), (100, 116)], ids=["usual", "tiny", "huge"])
def test_e8m0_scales_give_the_bits_that_float_scales_give(native, variant, exponents):
    for outputs, inputs, size, shuffled in [(65, 263, 32, False), (7, 13, 8, False), (70, 300, 128, True)]:
        weight = random_mxfp4(outputs, inputs, size, exponents, shuffled=shuffled)
        # One more row, whose scales are not powers of two, makes all scales floats.
        other = replace(weight, codes=weight.codes[:1], scales=weight.scales[:1] * 3)
        small, large, x = Packer(), Packer(), torch.randn(15, inputs)
        with_bytes, with_floats = small.pack(weight), large.pack(stacked([weight, other]))
        assert small.packed_bytes < large.packed_bytes
        expected = product(native, with_floats, x, outputs + 1)[:, :outputs].copy()
        assert np.isfinite(expected).all()
        assert expected.any(axis=0).all()
        for rows in (*range(1, 8), 15):
            assert_same_bits(product(native, with_bytes, x[:rows], outputs), expected[:rows])


@pytest.mark.parametrize(("form", "scale_bytes"), [("int4", 1), ("mxfp4", 4), ("fp4", 1)])
def test_e8m0_scales_must_match_the_format_and_the_data(native, form, scale_bytes):
    data = np.zeros((1, 64 * (16 + scale_bytes)), dtype=np.uint8)
    with pytest.raises(ValueError, match="dimension 1 of data"):
        native.matrix(data, form, 64, 32, None, 32, form == "int4")


def test_mxfp4_keeps_its_size_when_gate_and_up_are_padded(native, variant):
    weight, packer, x = random_mxfp4(40, 256), Packer(), torch.randn(3, 256)
    halves = product(native, packer.pack_gated(weight, weight), x, 128).reshape(3, 2, 2, 32)
    assert packer.packed_bytes == 128 * 256 * 4.25 / 8
    expected = np.pad(product(native, Packer().pack(weight), x, 40), ((0, 0), (0, 24)))
    for half in range(2):
        assert_same_bits(halves[:, :, half].reshape(3, 64), expected)


@pytest.mark.parametrize(
    ("kind", "error", "bits"), [("int4", 0.1, 4.5), ("fp4", 0.12, 4.5), ("fp8", 0.03, 8.25)]
)
def test_rounding_on_load_has_its_formats_error_and_size(native, kind, error, bits):
    torch.manual_seed(0)
    weight, packer = torch.randn(128, 256), Packer()
    quantized = quantise(weight, kind)
    packer.pack(quantized)
    assert error / 2 < (quantized.dense() - weight).std() < error
    assert packer.packed_bytes == weight.numel() * bits / 8
