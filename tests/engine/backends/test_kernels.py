"""The native module's boundary, and its blocks."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from paceline_engine.backends.cpu.packing import Packer
from paceline_engine.batch import Batch, Span
from tests.engine.running import assert_close, assert_same_bits


def floats(*shape, dtype=np.float32):
    return np.zeros(shape, dtype=dtype)


def ints(*values):
    return np.array(values, dtype=np.int32)


def read_only(array):
    array.flags.writeable = False
    return array


def misaligned(*shape):
    return np.zeros(np.prod(shape) * 4 + 1, dtype=np.uint8)[1:].view(np.float32).reshape(shape)


def valid_arguments(native):
    """For each function, its arguments in order."""

    def matrix(outputs, inputs):
        return Packer().pack(torch.zeros(outputs, inputs))

    keys, values, batch = floats(2, 3, 16, 32), floats(2, 3, 32, 16), ints(2, 0, 1, 2, -1)
    layer = native.attention(keys, values, 4, 1.0, 0)
    block = {"norm": floats(8), "epsilon": 1.0, "up": matrix(128, 8), "attention": layer}
    block |= {"down": matrix(8, 64), "residual": True, "post_norm": floats(8), "scale": 0.5}
    paged = {"keys": keys, "values": values, "heads": 4, "scale": 1.0, "window": 0, "frequencies": floats(8)}
    paged |= {"rotary_scale": 1.0, "query_norm": floats(16), "key_norm": floats(16), "epsilon": 0.0}
    paged |= {"value_norm": floats(16), "softcap": 1.0, "sinks": floats(4), "kv_source": "own"}
    how = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "key": 0, "position": 0, "count": 1}
    data = floats(1, 512, dtype=np.uint8)
    expert = native.block(None, 0, matrix(64, 8), None, matrix(8, 32), False)
    mixture = {"router": matrix(4, 8), "experts": (expert,) * 4, "top_k": 2, "groups": 2, "top_groups": 1}
    mixture |= {"score_bias": floats(4), "scales": floats(4), "router_norm": floats(8), "epsilon": 0.0}
    ending = {"post_norm": floats(8), "scale": 0.5}
    moe = {"norm": floats(8), "epsilon": 1.0, "experts": native.mixture(**mixture), "residual": True}
    activation = {
        "function": "gelu_tanh",
        "multiplier": "layer_input",
        "input": 1,
        "alpha": 1.0,
        "limit": 1.0,
    }
    with_input = native.block(None, 0, matrix(5, 8), native.activation(**activation), matrix(8, 5), True)
    blocks = native.block(*block.values()), native.branch_block(expert, with_input, 1.0)
    linear = {"weight": matrix(3, 8), "x": floats(2, 8), "out": floats(2, 3), "norm": floats(8)}
    addition = {"hidden": floats(2, 8), "term": floats(2, 8), "norm": floats(8), "epsilon": 1.0, "scale": 1.0}
    return {
        "activation": activation,
        "mixture": mixture,
        "moe_block": moe | ending,
        "branch_block": {"first": expert, "second": expert, "epsilon": 1.0} | ending,
        "add_normalised": addition,
        "matrix": {"data": data, "format": "float32", "outputs": 3, "inputs": 2, "bias": floats(64)},
        "attention": paged,
        "block": block,
        "linear": linear | {"epsilon": 1.0, "softcap": 1.0},
        "attend": {"layer": layer, "batch": batch, "qkv": floats(2, 8, 16), "out": floats(2, 4, 16)},
        "run_blocks": {"blocks": blocks, "hidden": floats(2, 8), "batch": batch, "inputs": floats(2, 2, 5)},
        "top_tokens": {"logits": floats(5), **how},
        "set_threads": {"count": 1},
        "use_variant": {"name": native.variants()[0]},
    }


BAD_BATCHES = [
    (ints(), "differ in rows"),
    (ints(1, 0, 0, 0), "differ in rows"),
    (ints(2, 0), "out of range"),
    (ints(2, 0, 0, 0, 1), "out of range"),
    (ints(0, 0, 0), "out of range"),
    (ints(2, -1, 0, 0), "out of range"),
    (ints(2, 0, -1, 0), "out of range"),
    (ints(2, 0, 0), "ends inside"),
    (ints(2, 31, 0, 0), "ends inside"),
    (ints(2, 0, 1, 0), "ends inside"),
    (ints(2, 2**31 - 1, 2**31 - 1, 0), "ends inside"),
    (ints(2, 0, 2, 0, -1, 0), "no trunk"),
    (ints(2, 0, 0, 3), "outside the pool"),
    (ints(2, 0, 0, -1), "outside the pool"),
    (ints(2, 0, 1, 0, 0), "before its child"),
    (ints(2, 0, 1, 0, -2), "before its child"),
    (ints(2, 1, 2, 0, 1, 0), "before its child"),
    (np.array([2, 0, 0, 0]), "element type"),
]
BAD_VALUES = [
    ("matrix", "format", "Q2_K", "unknown weight format"),
    ("matrix", "format", "", "unknown weight format"),
    ("matrix", "format", "fp8", "dimension 1 of data"),
    ("matrix", "format", "Q4_K", "group size is wrong"),
    ("matrix", "outputs", 0, "cannot be empty"),
    ("matrix", "inputs", -1, "cannot be empty"),
    ("matrix", "outputs", 65, "dimension 0 of data"),
    ("matrix", "data", floats(1, 512), "element type"),
    ("matrix", "bias", floats(3), "dimension 0 of bias"),
    ("attention", "keys", floats(2, 3, 16, 31), "dimension 3 of keys"),
    ("attention", "keys", floats(2, 3, 8, 32), "multiple of 16"),
    ("attention", "keys", floats(2, 3, 0, 32), "multiple of 16"),
    ("attention", "keys", floats(0, 3, 16, 32), "must divide"),
    ("attention", "keys", floats(2, 3, 16, 32, dtype=np.float64), "element type"),
    ("attention", "keys", read_only(floats(2, 3, 16, 32)), "read-only"),
    ("attention", "values", floats(2, 2, 32, 16), "dimension 1 of values"),
    ("attention", "values", floats(2, 3, 32, 16, dtype=np.float16), "element type"),
    ("attention", "values", read_only(floats(2, 3, 32, 16)), "read-only"),
    ("attention", "heads", 3, "must divide"),
    ("attention", "heads", 0, "must divide"),
    ("attention", "window", -1, "negative"),
    ("attention", "frequencies", floats(9), "of frequencies"),
    ("attention", "value_norm", floats(8), "of value_norm"),
    ("attention", "sinks", floats(2), "of sinks"),
    ("attention", "kv_source", "values", "unknown kv_source 'values'"),
    *(("attention", "softcap", value, "softcap") for value in (-1.0, np.nan, np.inf)),
    ("attention", "query_norm", floats(8), "of query_norm"),
    ("attention", "key_norm", floats(8), "of key_norm"),
    ("activation", "function", "tanh", "unknown function 'tanh'"),
    ("activation", "multiplier", "down", "unknown multiplier 'down'"),
    ("activation", "input", -1, "negative"),
    ("activation", "limit", np.nan, "positive"),
    ("mixture", "experts", (), "from 1 to 2048"),
    ("mixture", "top_k", 0, "at least 1"),
    ("mixture", "top_k", 3, "more than the experts"),
    *(("mixture", "groups", value, "groups must be equal") for value in (3, 4)),
    *(("mixture", "top_groups", value, "from 1 to groups") for value in (0, 3)),
    *(("mixture", name, floats(5), f"of {name}") for name in ("score_bias", "scales", "router_norm")),
    *((block, "post_norm", floats(9), "of post_norm") for block in ("block", "moe_block", "branch_block")),
    *((block, "norm", floats(9), "of norm") for block in ("block", "moe_block")),
    *((block, "residual", False, "needs the residual") for block in ("block", "moe_block")),
    ("add_normalised", "hidden", read_only(floats(2, 8)), "read-only"),
    ("add_normalised", "term", floats(1, 8), "dimension 0 of term"),
    ("add_normalised", "norm", floats(7), "of norm"),
    ("run_blocks", "inputs", floats(1, 2, 5), "dimension 0 of layer_inputs"),
    *(("run_blocks", "inputs", bad, "layer input") for bad in (None, floats(2, 1, 5), floats(2, 2, 4))),
    ("linear", "softcap", -1.0, "softcap"),
    ("linear", "x", floats(2, 7), "dimension 1 of x"),
    ("linear", "x", floats(8), "has 1 dimensions"),
    ("linear", "x", floats(2, 8, dtype=np.float64), "element type"),
    ("linear", "x", floats(2, 8, dtype=">f4"), "element type"),
    ("linear", "x", floats(2, 16)[:, ::2], "contiguous"),
    ("linear", "x", misaligned(2, 8), "element type"),
    ("linear", "x", memoryview(bytearray(65))[1:].cast("f", (2, 8)), "not aligned"),
    ("linear", "out", floats(1, 3), "dimension 0 of out"),
    ("linear", "out", floats(2, 4), "dimension 1 of out"),
    ("linear", "out", read_only(floats(2, 3)), "read-only"),
    ("linear", "norm", floats(7), "of norm"),
    ("attend", "qkv", floats(2, 7, 16), "dimension 1 of qkv"),
    ("attend", "qkv", read_only(floats(2, 8, 16)), "read-only"),
    ("attend", "out", floats(1, 4, 16), "dimension 0 of out"),
    ("attend", "out", read_only(floats(2, 4, 16)), "read-only"),
    ("run_blocks", "hidden", floats(2, 9), "differ in width"),
    ("run_blocks", "hidden", read_only(floats(2, 8)), "read-only"),
    *((function, "batch", *bad) for function in ("attend", "run_blocks") for bad in BAD_BATCHES),
    ("top_tokens", "logits", floats(1, 5), "has 2 dimensions"),
    ("top_tokens", "logits", floats(2**24), "too large"),
    *(("top_tokens", "temperature", value, "temperature") for value in (-1.0, 1e-35, np.nan, np.inf)),
    *(("top_tokens", "top_p", value, "top_p") for value in (-0.1, 1.1, np.nan)),
    ("top_tokens", "top_k", -1, "top_k"),
    *(("top_tokens", "count", value, "count") for value in (0, 65)),
    ("set_threads", "count", 0, "at least 1"),
    ("use_variant", "name", "mmx", "cannot run the mmx"),
]


@pytest.mark.parametrize(("function", "name", "value", "message"), BAD_VALUES)
def test_a_bad_argument_is_refused(native, function, name, value, message):
    arguments = valid_arguments(native)[function]
    getattr(native, function)(*arguments.values())
    with pytest.raises(ValueError, match=message):
        getattr(native, function)(*(arguments | {name: value}).values())


def test_an_object_of_the_wrong_kind_is_refused_in_every_place(native):
    valid = valid_arguments(native)
    for function, arguments in valid.items():
        for name in arguments.keys() - {"residual"}:
            block, matrix = valid["run_blocks"]["blocks"][0], valid["linear"]["weight"]
            wrong = {"blocks": (matrix,), "experts": (matrix,), "first": matrix, "second": matrix}.get(
                name, block
            )
            with pytest.raises(TypeError):
                getattr(native, function)(*(arguments | {name: wrong}).values())
    with pytest.raises(TypeError):
        native.run_blocks(valid["run_blocks"]["blocks"], floats(2, 8), None, floats(2, 2, 5))


@pytest.mark.parametrize(
    ("up", "down", "attends"),
    [
        ((127, 8), (8, 64), True),
        ((128, 8), (8, 63), True),
        ((128, 8), (9, 64), True),
        ((128, 8), (8, 65), False),
    ],
)
def test_matrices_that_do_not_make_a_block_are_refused(native, up, down, attends):
    layer = valid_arguments(native)["attend"]["layer"] if attends else None
    up, down = (Packer().pack(torch.zeros(shape)) for shape in (up, down))
    with pytest.raises(ValueError, match="do not fit together"):
        native.block(floats(8), 1.0, up, layer, down, True)


def test_blocks_that_do_not_make_a_mixture_or_branches_are_refused(native):
    valid = valid_arguments(native)
    attends, branches = valid["run_blocks"]["blocks"]
    mixture, expert = valid["mixture"], valid["branch_block"]["first"]
    wider = native.block(
        None, 0, Packer().pack(torch.zeros(64, 9)), None, Packer().pack(torch.zeros(9, 32)), False
    )
    for experts, message in [
        ((expert,) * 6, "an output for each expert"),
        ((expert,) * 2049, "from 1 to 2048"),
        ((expert, expert, expert, wider), "differ in width"),
        ((expert, expert, expert, attends), "must be an MLP block"),
    ]:
        with pytest.raises(ValueError, match=message):
            native.mixture(**mixture | {"experts": experts})
    for other, message in [(wider, "differ in width"), (branches, "cannot have"), (attends, "cannot have")]:
        with pytest.raises(ValueError, match=message):
            native.branch_block(expert, other, 1.0)


def constant_experts(native, router_bias, top_k):
    """Expert e gives 1 in column e, so a row's result is its weights."""
    count, packer = len(router_bias), Packer()
    up = packer.pack(torch.zeros(64, count))
    downs = (packer.pack(torch.zeros(count, 32), bias) for bias in torch.eye(count))
    experts = tuple(native.block(None, 0, up, None, down, False) for down in downs)
    router = packer.pack(torch.zeros(count, count), torch.tensor(router_bias))
    return native.moe_block(None, 0, native.mixture(router, experts, top_k, normalize=True), False)


def test_of_experts_with_equal_scores_the_first_are_chosen(native, variant):
    block = constant_experts(native, [0.0, *[1.0] * 19], top_k=2)
    gc.collect()  # a block must keep its own parts alive
    assert apply(native, block, torch.zeros(1, 20)).tolist() == [[0, 0.5, 0.5, *[0] * 17]]


def test_a_row_of_nan_among_experts_stays_nan_and_harms_no_other(native, variant):
    hidden = torch.tensor([[torch.nan] * 4, [0.0] * 4])
    spoiled, clean = apply(native, constant_experts(native, [0.0, 0.0, 2.0, 1.0], top_k=1), hidden)
    assert np.isnan(spoiled).all()
    assert clean.tolist() == [0, 0, 1, 0]


def mlp_block(native, weights, shard, shards, residual):
    gate, up, down = (weight.chunk(shards)[shard] for weight in weights[:3])
    packer = Packer()
    gated = packer.pack_gated(gate, up)
    return native.block(np.ones(40, np.float32), 1e-5, gated, None, packer.pack(down.T), residual)


def attention_block(native, weights, shard, shards, residual):
    query, key, value, out = (weight.chunk(shards)[shard] for weight in weights)
    heads, packer = 2 // shards, Packer()
    frequencies = np.geomspace(1, 1e-3, 24, dtype=np.float32)
    layer = native.attention(floats(heads, 2, 48, 32), floats(heads, 2, 32, 48), heads, 0.1, 0, frequencies)
    qkv = packer.pack(torch.cat([query, key, value]))
    return native.block(np.ones(40, np.float32), 1e-5, qkv, layer, packer.pack(out.T), residual)


def apply(native, block, hidden):
    result = hidden.numpy().copy()
    native.run_blocks((block,), result, Batch([Span([0] * len(result), 0, [1, 0])]).native_layout)
    return result


@pytest.mark.parametrize("make", [mlp_block, attention_block])
def test_two_shards_of_a_block_sum_to_the_whole(native, variant, make):
    torch.manual_seed(0)
    weights, hidden = torch.randn(4, 96, 40) * 0.2, torch.randn(37, 40)
    whole = make(native, weights, 0, 1, residual=True)
    shards = [make(native, weights, shard, 2, residual=shard == 0) for shard in range(2)]
    gc.collect()  # a block must keep its own parts alive
    assert_close(sum(apply(native, shard, hidden) for shard in shards), apply(native, whole, hidden), 2e-6)


def test_callers_on_several_threads_take_turns(native):
    torch.manual_seed(0)
    block, inputs = mlp_block(native, torch.randn(3, 96, 40), 0, 1, True), torch.randn(64, 20, 40)
    expected = np.stack([apply(native, block, hidden) for hidden in inputs])
    native.set_threads(3)
    with ThreadPoolExecutor(4) as callers:
        actual = np.stack(list(callers.map(lambda hidden: apply(native, block, hidden), inputs)))
    assert_same_bits(actual, expected)


def test_a_value_too_large_for_fp16_is_cached_as_the_largest(native, variant):
    layer = native.attention(*(floats(1, 1, *s, dtype=np.float16) for s in [(16, 32), (32, 16)]), 1, 1.0, 0)
    qkv, out = floats(1, 3, 16), floats(1, 1, 16)
    qkv[0, 1:] = -1e6
    native.attend(layer, ints(1, 0, 0, 0), qkv, out)
    assert (out == -65504).all()
