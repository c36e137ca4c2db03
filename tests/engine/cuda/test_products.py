import random
from dataclasses import replace

import pytest
import torch

from paceline_engine.backends.cuda.kernels import hardware, products
from paceline_engine.backends.cuda.kernels.dequantize import widened
from paceline_engine.backends.cuda.kernels.products import multiply
from paceline_engine.backends.cuda.matrix import pack
from paceline_engine.quant.scheme import Stored
from paceline_engine.quant.weight import BITS, QuantizedWeight, columns, quantise, stacked

pytestmark = pytest.mark.triton

BF16, FP16, FP32 = DTYPES = torch.bfloat16, torch.float16, torch.float32
KINDS = ("int4", "int4 with zeros", "int8", "int8 with zeros", "fp4", "fp8")
META = torch.device("meta")


def random_weight(kind, outputs, inputs, size=128, scales=FP32, act_order=False):
    """With every code and, at 8 bits, every zero. `kind` is from KINDS, or None for a plain tensor."""
    if kind is None:
        return torch.randn(outputs, inputs) / 16
    name, groups = kind.split()[0], torch.arange(inputs) // size
    codes = torch.randint(1 << BITS[name], (outputs, inputs), dtype=torch.uint8)
    if name == "fp8":
        codes[codes & 0x7F == 0x7F] = 1  # not NaN
    shape = outputs, int(groups[-1]) + 1
    low, high = (0, 17) if name == "int4" else (-128, 128)
    return QuantizedWeight(
        name,
        codes,
        ((torch.rand(shape) + 0.25) * torch.randn(shape).sign() / (4 << BITS[name])).to(scales).float(),
        groups[torch.randperm(inputs)] if act_order else groups,
        torch.randint(low, high, shape, dtype=torch.int8) if "zeros" in kind else None,
    )


def random_mxfp4(outputs, inputs, size=32, exponents=(-9, -3)):
    weight = random_weight("fp4", outputs, inputs, size)
    return replace(weight, scales=(2.0 ** torch.randint(*exponents, weight.scales.shape).double()).float())


def meta_weight(kind, outputs, inputs, size=128, scales=FP16, act_order=False):
    if kind is None:
        return torch.empty(outputs, inputs, device=META)
    groups, shape = torch.arange(inputs) // size, (outputs, -(-inputs // size))
    return QuantizedWeight(
        kind.split()[0],
        torch.empty(outputs, inputs, dtype=torch.uint8, device=META),
        torch.empty(shape, dtype=scales, device=META),
        groups[torch.randperm(inputs)] if act_order else groups,
        torch.empty(shape, dtype=torch.int8, device=META) if "zeros" in kind else None,
    )


def dense(weight, dtype):
    return weight.dense(dtype) if isinstance(weight, QuantizedWeight) else weight.to(dtype)


def check_product(weight, rows, dtype, device, bias=None, out_dtype=None):
    matrix, x = pack(weight, bias, device, dtype), torch.randn(rows, weight.shape[1]).to(dtype)
    assert torch.equal(matrix.dense(slice(None)).cpu(), dense(weight, dtype))
    exact = dense(weight, FP32 if matrix.kind else dtype).double()
    expected = x.double() @ exact.T + (0 if bias is None else bias.to(dtype))
    result = multiply(x.to(device), matrix, out_dtype)
    assert (result.dtype, result.shape) == (out_dtype or dtype, expected.shape)
    # Each weight may be rounded once, and so may the result. Sums in fp32 have errors of their own.
    spread = (x.double() ** 2 @ exact.T**2).sqrt()
    eps = max(torch.finfo(dtype).eps, 2e-6)
    assert ((result.cpu() - expected).abs() <= eps * (2 * spread + expected.abs())).all()
    assert not matrix.counters.any()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_product_matches_the_dequantised_weights(device, kind, dtype):
    draw = random.Random(f"{kind} {dtype}")
    for size in (16, 32, 64, 128):
        outputs, inputs = draw.randint(1, 150), draw.randint(1, 600)
        weight = random_weight(kind, outputs, inputs, size, draw.choice(DTYPES), draw.random() < 0.3)
        bias = draw.choice([None, torch.randn(outputs)])
        check_product(weight, draw.choice([1, 2, 8, 16, 24, 48]), dtype, device, bias)


@pytest.mark.parametrize("size", [32, 128])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_code_is_decoded_exactly(device, kind, dtype, size):
    weight = random_weight(kind, 64, 128, size)
    weight = replace(weight, scales=2.0 ** torch.randint(-4, 4, weight.scales.shape))
    weight.scales[0] *= -1  # or fp4's would be held as E8M0
    inputs = torch.randperm(128)[: 32 if dtype == FP32 else 128]
    result = multiply(torch.eye(128)[inputs].to(device, dtype), pack(weight, None, device, dtype), FP32)
    assert torch.equal(result.cpu(), weight.dense().T[inputs])


@pytest.mark.parametrize(
    ("dtype", "size", "exponents"),
    [
        (BF16, 32, (-9, 9)),
        (BF16, 32, (-102, -95)),  # the kernel decodes these weights as subnormals
        (BF16, 128, (-127, -124)),
        (FP16, 32, (-27, -18)),
        (FP32, 32, (-127, -124)),
    ],
)
def test_e8m0_scales_give_the_bits_that_float_scales_give(device, dtype, size, exponents):
    weight, x = random_mxfp4(20, 200, size, exponents), (torch.randn(3, 200) * 1024).to(device, dtype)
    # One more row, whose scales are negative, makes all scales floats.
    other = replace(weight, codes=weight.codes[:1], scales=-weight.scales[:1])
    with_bytes, with_floats = (pack(each, None, device, dtype) for each in (weight, stacked([weight, other])))
    assert (with_bytes.scales.itemsize, with_floats.scales.itemsize) == (1, 2)
    assert torch.equal(with_bytes.dense(slice(None)).cpu(), weight.dense(dtype))
    assert torch.equal(widened(with_bytes), widened(with_floats)[:20])
    expected = multiply(x, with_floats, FP32)[:, :20]
    assert expected.any()
    assert torch.equal(multiply(x, with_bytes, FP32), expected)


@pytest.mark.parametrize("size", [32, 128])
def test_a_scale_is_not_rounded_to_the_type_of_the_activations(device, size):
    weight = random_weight("int8", 16, 1024, size)
    # Rounded either way, this scale is 0.4% off. Only with small groups are the weights themselves rounded.
    weight = replace(weight, codes=weight.codes % 128, scales=torch.full_like(weight.scales, 1 + 2**-8))
    result = multiply(torch.ones(1, 1024, dtype=BF16, device=device), pack(weight, None, device, BF16), FP32)
    expected = weight.dense(BF16 if size < 128 else FP32).float().sum(1)
    torch.testing.assert_close(result[0].cpu(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("size", "act_order", "cut", "gathered"),
    [
        (1000, False, slice(None), False),
        (256, False, slice(None), False),
        (128, False, slice(64, 400), False),
        (128, False, slice(50, 300), True),
        (128, True, slice(None), True),
        (128, True, slice(250, 500), True),
        (100, False, slice(None), True),
        (8, False, slice(0, 100), True),
        (1, True, slice(0, 20), True),
    ],
)
def test_any_grouping_works_and_only_irregular_ones_are_gathered(device, size, act_order, cut, gathered):
    weight = columns(random_weight("int4 with zeros", 40, 500, size, FP16, act_order), cut)
    assert (pack(weight, None, device, BF16).order is not None) == gathered
    check_product(weight, 3, BF16, device)


@pytest.mark.parametrize("kind", ["int4", "int8", "fp4", "fp8"])
def test_weights_quantised_online_are_multiplied(device, kind):
    check_product(quantise(torch.randn(100, 100) / 50, kind), 5, BF16, device)


def test_the_matrices_of_real_checkpoints_are_multiplied(device):
    # Imported here, because each process that compiles kernels imports this module.
    from transformers import AutoConfig

    from paceline_engine.quant.formats import scheme_of
    from tests.engine.checkpoints import HERE, NAMES, stored_tensors, tool_digests

    for name in NAMES:
        scheme = scheme_of(AutoConfig.from_pretrained(HERE / name), HERE / name)
        prefix, (outputs, inputs, _) = next(each for each in tool_digests(name).items() if "down" in each[0])
        check_product(scheme.read(Stored(stored_tensors(name), prefix, outputs, inputs)), 4, BF16, device)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("kind", [None, "int8"])
def test_logits_are_not_rounded_to_16_bits(device, kind, dtype):
    weight, x = random_weight(kind, 200, 300), torch.randn(37, 300).to(dtype)
    result = multiply(x.to(device), pack(weight, None, device, dtype), FP32)
    expected = x.float() @ dense(weight, FP32 if kind else dtype).float().T
    torch.testing.assert_close(result.cpu(), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("splits", [1, 2, 5])
@pytest.mark.parametrize("kind", [None, "fp4"])
def test_split_sums_are_complete_and_repeat_exactly(device, monkeypatch, kind, splits):
    monkeypatch.setattr(products, "_splits", lambda *arguments: splits)
    weight, bias = random_weight(kind, 140, 850, 64), torch.randn(140)
    check_product(weight, 9, BF16, device, bias, FP32)
    matrix, x = pack(weight, bias, device, BF16), torch.randn(9, 850).to(device, BF16)
    assert torch.equal(multiply(x, matrix, FP32), multiply(x, matrix, FP32))


@pytest.mark.parametrize(("rows", "capability"), [(300, 86), (40, 90), (130, 90)])
def test_many_rows_are_multiplied_in_blocks(device, monkeypatch, rows, capability):
    monkeypatch.setattr(hardware, "stand_in", hardware.Gpu(capability, 4))
    check_product(random_weight("int4 with zeros", 70, 200, 128, FP16), rows, BF16, device, torch.randn(70))


@pytest.mark.parametrize(
    ("kind", "size", "dtype", "act_order"),
    [
        ("int4 with zeros", 128, BF16, False),
        ("fp4", 32, BF16, False),
        ("fp8", 1000, FP16, False),
        ("int8", 64, FP32, False),
        ("int4", 32, BF16, True),
    ],
)
def test_a_long_prompt_is_multiplied(device, kind, size, dtype, act_order):
    weight = random_weight(kind, 70, 128 if act_order else 200, size, FP32, act_order)
    check_product(weight, 1024, dtype, device, torch.randn(70))


def test_nan_in_a_padding_row_stays_in_that_row(device):
    matrix = pack(random_weight("int4 with zeros", 100, 1100), None, device, BF16)
    x = torch.randn(4, 1100).to(device, BF16)
    expected = multiply(x, matrix)
    x[2:] = torch.nan
    assert torch.equal(multiply(x, matrix)[:2], expected[:2])


def test_an_unquantised_matrix_is_a_copy_that_can_be_shared(device):
    weight = torch.randn(30, 20).T
    matrix = pack(weight, None, device, FP32)
    check_product(weight, 2, FP32, device, torch.randn(20))
    assert matrix.plain.is_contiguous()
    assert matrix.plain.data_ptr() == matrix.codes.data_ptr() != weight.data_ptr()


def test_some_rows_are_dequantised_alone(device):
    weight = random_weight("fp4", 50, 200, 32, act_order=True)
    assert torch.equal(pack(weight, None, device, FP32).dense(slice(45, 60)).cpu(), weight.dense()[45:])


@pytest.mark.parametrize(("kind", "size", "bits"), [("fp4", 64, 4.25), ("fp8", 5120, 8)])
def test_a_matrix_takes_little_more_than_its_codes_and_scales(kind, size, bits):
    matrix = pack(meta_weight(kind, 27648, 5120, size, BF16), None, META, BF16)
    assert 1 <= matrix.nbytes / (27648 * 5120 * bits / 8) < 1.001


@pytest.mark.parametrize("stored", DTYPES)
def test_scales_take_the_narrowest_type_that_holds_them(device, stored):
    weight = random_weight("int4", 20, 256, scales=stored)
    assert pack(weight, None, device, BF16).scales.dtype == stored
