"""Draft heads at their published shapes, on the meta device: what they launch, copy and compile."""

from functools import cache
from unittest.mock import patch

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu.heads import DFLASH, HEADS, in_and_outside_graph, rehearsed_head, round_launches
from paceline_engine.backends.cuda import graphs
from tests.engine.cuda.compiling import check_compiles


@cache
def loaded(name):
    """With few buckets, and one of DFlash's layers, which are alike."""
    with patch.object(graphs, "_BUCKETS", (1, 32, 512)), patch.dict(DFLASH, num_hidden_layers=1):
        return rehearsed_head(name)


class Crossings(TorchFunctionMode):
    """Lists the calls that take values from the host and give a tensor on the device."""

    def __init__(self):
        super().__init__()
        self.waiting = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        result, name = function(*arguments, **(options or {})), function.__name__
        from_host = any(
            torch.is_tensor(each) and each.is_cpu and each.ndim for each in tree_leaves(arguments)
        )
        from_host |= name in ("tensor", "as_tensor", "new_tensor")
        from_host |= name == "__getitem__" and isinstance(arguments[1], list)
        if from_host and getattr(result, "is_meta", False) and not (options or {}).get("non_blocking"):
            self.waiting.append(name)
        return result


@pytest.mark.triton
@pytest.mark.parametrize("name", HEADS)
def test_a_round_compiles_nothing_that_loading_has_not(name):
    head, loading = loaded(name)
    sizes = head.vocabulary_sizes
    rounds = [(1, 1, size) for size in sizes]
    rounds += [
        (count, rows, sizes[-1]) for count, rows in [(3, 3), (7, 5), (12, 1), (head.most_sequences, 31)]
    ]

    launches = [each for shape in rounds for step in round_launches(head, *shape) for each in step]

    assert not {each.variant for each in launches} - {each.variant for each in loading}


@pytest.mark.triton
@pytest.mark.parametrize("name", HEADS)
def test_a_heads_step_waits_for_the_device_only_for_its_tokens(name):
    head, _ = loaded(name)
    with Crossings() as crossings:
        steps = round_launches(head, 2, 3, head.vocabulary_sizes[-1])

    assert not crossings.waiting
    assert [[each.name for each in step].count("download") for step in steps] == [1, 1]


@pytest.mark.triton
@pytest.mark.parametrize("name", HEADS)
def test_a_later_step_has_at_most_30_launches_outside_its_graph(name):
    head, _ = loaded(name)
    _, (_, later) = in_and_outside_graph(head, head.vocabulary_sizes[-1])
    assert later <= 30


def loading_of_each_head():
    for name in HEADS:
        loaded(name)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_kernel_of_the_published_heads_compiles_without_spills():
    assert check_compiles(loading_of_each_head) >= {"_write_cache", "_attend", "_product", "_rank_chunks"}
