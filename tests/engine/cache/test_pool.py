import pytest
import torch

from paceline_engine.backends.cpu.modules import LAYOUT
from paceline_engine.cache.pages import PAGE_SIZE
from paceline_engine.cache.pool import KVPool
from paceline_engine.cache.specs import AttentionSpec
from tests.engine.running import cache_tensors

SPECS = [AttentionSpec(2, 16, 16, 8), AttentionSpec(1, 48, 32, None), AttentionSpec(2, 16, 16, None)]


@pytest.fixture(params=[{}, LAYOUT], ids=["plain", "native"])
def pool(request):
    return KVPool(SPECS, 3, torch.float16, torch.device("cpu"), request.param)


def test_each_layer_has_its_own_shape_and_a_page_is_their_sum(pool):
    assert [tuple(layer["keys"].shape[2:]) for layer in pool.layers] == [(2, 16), (1, 48), (2, 16)]
    assert pool.layers[1]["values"].shape == (3, PAGE_SIZE, 1, 32)
    assert 3 * pool.page_bytes == sum(tensor.nbytes for tensor in cache_tensors(pool))


def test_moves_happen_at_once_in_every_layer(pool):
    before = [tensor.normal_().flatten(0, 1).clone() for tensor in cache_tensors(pool)]
    pool.move([(31, 70), (32, 31)])
    for tensor, expected in zip(cache_tensors(pool), before, strict=True):
        expected[[31, 32]] = expected[[70, 31]]
        assert torch.equal(tensor.flatten(0, 1), expected)
