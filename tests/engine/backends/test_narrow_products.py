"""Products that round their inputs, bf16 in 12 bits, and the block types of GGUF files."""

from typing import get_args

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from paceline_engine.allocation import Arena
from paceline_engine.backends.cpu.packing import Packer
from paceline_engine.backends.cpu.panels.floats import bf12_panels
from paceline_engine.quant.ggml import BlockType, BlockWeight, block_size
from paceline_engine.quant.weight import QuantizedWeight, columns
from tests.engine.backends.test_packing import SHAPES, product, random_coded, random_mxfp4
from tests.engine.running import assert_close, assert_same_bits

BLOCK_TYPES = get_args(BlockType)
ROWS = [*range(1, 8), 13, 97]


def random_blocks(kind, outputs, inputs, byte=None):
    """Any bytes are a block, so long as its fp16 scales are finite."""
    torch.manual_seed(outputs + inputs)
    weights, size = block_size(kind)
    blocks = torch.randint(256, (outputs, inputs // weights, size), dtype=torch.uint8)
    if byte is not None:
        blocks.fill_(byte)
    at, count = 208 * (kind == "Q6_K"), 1 + (kind in ("Q4_K", "Q5_K"))
    blocks[:, :, at : at + 2 * count] = torch.randn(*blocks.shape[:2], count).half().view(torch.uint8)
    return BlockWeight(kind, blocks.flatten(1))


def rounded_to_8_bits(x, run):
    runs = F.pad(x, (0, -x.shape[1] % run)).unflatten(1, (-1, run))
    steps = runs.abs().amax(2, keepdim=True) / 127
    return ((runs.double() * (1 / steps)).round() * steps).flatten(1)[:, : x.shape[1]]


def check_everywhere(native, weight, x, expected):
    """The same bits for any number of rows and threads, on each variant."""
    matrix, outputs = Packer(narrow_inputs=True).pack(weight), weight.shape[0]
    whole = product(native, matrix, x, outputs)
    assert_close(whole, expected.numpy(), 2e-6)
    for threads, name in enumerate(native.variants(), start=2):
        native.use_variant(name)
        native.set_threads(threads)
        for rows in ROWS:
            assert_same_bits(product(native, matrix, x[:rows], outputs), whole[:rows])


def test_bf16_weights_meet_inputs_that_are_rounded_as_torch_rounds_them(native):
    for outputs, inputs in SHAPES:
        torch.manual_seed(inputs)
        weight, x = torch.randn(outputs, inputs).bfloat16(), torch.randn(97, inputs)
        x[0] = (x[0].bfloat16().float().view(torch.int32) | 0x8000).view(torch.float32)  # ties
        check_everywhere(native, weight, x, x.bfloat16().double() @ weight.double().T)


@pytest.mark.parametrize("size", [8, 16, 32, 64, 128])
@pytest.mark.parametrize(
    ("kind", "zeros"), [("int8", False), ("int8", True), ("int4", False), ("int4", True), ("fp4", False)]
)
def test_integer_weights_meet_8_bit_inputs(native, kind, zeros, size):
    for outputs, inputs in [(70, 384), (33, 255)]:
        weight = random_coded(kind, outputs, inputs, size, zeros=zeros, shuffled=False)
        x = torch.randn(97, inputs) * torch.randn(inputs).exp()
        rounded = rounded_to_8_bits(x, min(size, 32 if kind == "fp4" else 64))
        check_everywhere(native, weight, x, rounded @ weight.dense().double().T)


def test_mxfp4_meets_8_bit_inputs(native):
    weight, x = random_mxfp4(70, 288), torch.randn(97, 288)
    check_everywhere(native, weight, x, rounded_to_8_bits(x, 32) @ weight.dense().double().T)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_a_gguf_type_has_the_gguf_packages_values_at_its_stored_size(native, kind):
    weight = random_blocks(kind, 130, 768 if block_size(kind)[0] == 256 else 416)
    x, dense = torch.randn(97, weight.shape[1]), weight.dense().double()
    check_everywhere(
        native, weight, x, rounded_to_8_bits(x, 16 if kind in ("Q6_K", "Q8_0") else 32) @ dense.T
    )
    wide = Packer()
    assert_close(product(native, wide.pack(weight), x, 130), (x.double() @ dense.T).numpy(), 1e-4)
    assert wide.packed_bytes == 192 * weight.blocks.shape[1]


@pytest.mark.parametrize("kind", [*BLOCK_TYPES, "int8", "int4", "fp4"])
def test_the_most_extreme_codes_overflow_no_sum(native, kind):
    x = torch.ones(97, 256) * torch.tensor([1.0, -1.0]).repeat(49)[:97, None]
    for byte in (0, 0x77, 0x7F, 0x80, 0xFF):
        if kind in BLOCK_TYPES:
            weight = random_blocks(kind, 64, 256, byte)
        else:
            codes = torch.full((64, 256), byte if kind == "int8" else byte & 15, dtype=torch.uint8)
            weight = QuantizedWeight(kind, codes, torch.full((64, 2), 3.0), torch.arange(256) // 128)
        check_everywhere(native, weight, x, x.double() @ weight.dense().double().T)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_and_no_other(native, variant, value):
    x = torch.randn(3, 256)
    x[1, 77] = value
    for weight in (torch.randn(64, 256).bfloat16(), random_blocks("Q4_K", 64, 256)):
        finite = np.isfinite(product(native, Packer(narrow_inputs=True).pack(weight), x, 64))
        assert finite.sum(axis=1).tolist() == [64, 0, 64]


@pytest.mark.parametrize("kind", ["Q4_0", "Q6_K"])
def test_blocks_can_be_cut_and_reordered_by_column(native, kind):
    weight = random_blocks(kind, 9, 768)
    for wanted in (slice(256, 512), slice(300, 600), torch.randperm(768)):
        part = weight.columns(wanted)
        for cut, dense in (
            (part, weight.dense()[:, wanted]),
            (columns(part, slice(5, 90)), part.dense()[:, 5:90]),
        ):
            x = torch.randn(3, dense.shape[1])
            assert_close(product(native, Packer().pack(cut), x, 9), (x @ dense.T).numpy(), 1e-4)


@pytest.mark.parametrize("kind", [*BLOCK_TYPES, torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_tied_table_is_read_from_the_heads_panels(native, kind):
    table = random_blocks(kind, 128, 512) if kind in BLOCK_TYPES else torch.randn(128, 33).to(kind)
    dense, tied, alone = table.dense() if kind in BLOCK_TYPES else table.float(), Packer(bf12=True), Packer()
    embeddings = tied.pack_tied(table, None, table)[1], Packer().keep_table(table)
    alone.pack(table)
    assert tied.packed_bytes == alone.packed_bytes
    for ids in (torch.tensor([0, 127, 64, 5, 5]), torch.tensor([[3, 99]])):
        assert all(torch.equal(embedding(ids), dense[ids]) for embedding in embeddings)


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("inputs", [128, 328, 384])  # whole chunks are unpacked in another way
def test_12_bits_give_the_bits_of_bf16(native, variant, narrow, inputs):
    torch.manual_seed(0)
    weight, x = torch.randn(576, inputs).bfloat16(), torch.randn(97, inputs)
    weight[1:4, ::7] *= 1e6  # exceptions, among them a whole panel's first and last weights
    weight[0, 0], weight[-1, -1], weight[70] = 0, 1e-30, 0
    small, large = Packer(narrow_inputs=narrow, bf12=True), Packer(narrow_inputs=narrow)
    compressed, expected = small.pack(weight), product(native, large.pack(weight), x, 576)
    assert small.packed_bytes == 0.75 * large.packed_bytes
    for rows in ROWS:
        assert_same_bits(product(native, compressed, x[:rows], 576), expected[:rows])
    assert np.array_equal(product(native, compressed, torch.eye(inputs), 576).T, weight.float().numpy())


def test_weights_of_very_different_sizes_stay_in_16_bits(native):
    weight, packer = (torch.randn(64, 128) * 10 ** torch.randn(64, 128).mul(4)).bfloat16(), Packer(bf12=True)
    packer.pack(weight)
    assert packer.packed_bytes == weight.nbytes


def test_exceptions_must_fit_their_matrix(native):
    panels = bf12_panels(torch.randn(64, 256).bfloat16(), Arena())
    high_bytes, starts, entries = panels.options["exceptions"]
    for exceptions, message in [
        (None, "has exceptions"),
        ((high_bytes[:15], starts, entries), "high_bytes"),
        ((high_bytes, starts[:-1], entries), "starts"),
        ((high_bytes, starts + 1, entries), "not among the entries"),
    ]:
        with pytest.raises(ValueError, match=message):
            native.matrix(panels.data.numpy(), "bf12", 64, 256, None, exceptions=exceptions)
