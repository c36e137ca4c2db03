import pytest
import torch
import triton
import triton.language as tl

from paceline_engine.backends.cuda.kernels.fp8 import from_e4m3, to_e4m3

pytestmark = pytest.mark.triton


@triton.jit
def decode(codes, values):
    at = tl.arange(0, 256)
    tl.store(values + at, from_e4m3(tl.load(codes + at), values.dtype.element_ty))


@triton.jit
def encode(values, codes):
    at = tl.arange(0, 65536)
    tl.store(codes + at, to_e4m3(tl.load(values + at)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_code_has_its_value(device, dtype):
    codes, values = torch.arange(256, device=device).byte(), torch.empty(256, dtype=dtype, device=device)
    decode[(1,)](codes, values)
    expected = codes.view(torch.float8_e4m3fn).to(dtype)
    assert torch.equal(values[~expected.isnan()], expected[~expected.isnan()])


def test_every_fp16_number_is_rounded_as_torch_rounds_it(device):
    values = torch.arange(-32768, 32768, device=device).short().view(torch.float16).float().nan_to_num()
    codes = torch.empty(len(values), dtype=torch.uint8, device=device)
    encode[(1,)](values, codes)
    assert torch.equal(codes, values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8))


def test_the_interpreter_notices_a_store_past_the_end_of_a_tensor(device):
    if device.type == "cuda":
        pytest.skip("only the interpreter checks")
    with pytest.raises(Exception, match="out of bounds"):
        decode[(1,)](torch.zeros(256, dtype=torch.uint8), torch.empty(256)[:255])
