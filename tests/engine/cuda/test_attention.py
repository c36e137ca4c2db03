"""Paged tree attention and the cache's writer, against the reference backend's attention."""

import random
from dataclasses import replace

import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from paceline_engine.backends.attention import LayerInput
from paceline_engine.backends.cuda.kernels.attention import attend
from paceline_engine.backends.cuda.kernels.cache_write import HeadTransform, write_cache
from paceline_engine.backends.cuda.kernels.hardware import Gpu, gpu_of
from paceline_engine.backends.cuda.plans.attention import PlacedSpan, Tiling, plan
from paceline_engine.backends.cuda.step import StepLayout
from paceline_engine.backends.reference.attention import TorchAttention
from paceline_engine.batch import Batch, Span
from paceline_engine.cache.pages import PAGE_SIZE, pages_for
from paceline_engine.cache.pool import KVPool, SidePools, indexable
from paceline_engine.cache.specs import AttentionSpec
from paceline_engine.tree import ROOT
from tests.engine.cuda.compiling import check_compiles

pytestmark = pytest.mark.triton

BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
TOLERANCES = {BF16: 2e-2, FP16: 3e-3, FP32: 2e-5}


def random_spans(dice, count, longest):
    """Prefill, decoding and trees. Some of a tree's nodes may be cached already, as a draft's are."""
    shapes = []
    for _ in range(count):
        parents = [dice.randrange(ROOT, node) for node in range(dice.choice([0, 0, 3, 9, 40]))]
        end = dice.randint(1, longest) + len(parents)
        shapes.append((end - dice.randint(1, min(end, dice.choice([1, 5, 20]))), end, parents))
    pages = list(range(sum(pages_for(end) for _, end, _ in shapes)))
    dice.shuffle(pages)
    return [
        Span([0] * (end - start), start, [pages.pop() for _ in range(pages_for(end))], parents)
        for start, end, parents in shapes
    ]


def pool_with_context(spec, spans, dtype, device):
    """Random numbers in the slots that are cached, and NaN in the others."""
    pool = KVPool([spec], 1 + max(max(span.pages) for span in spans), dtype, device, {})
    for tensor in (pool.layers[0][name] for name in spec.token_shapes()):
        slots = indexable(tensor).flatten(0, 1)
        for span in spans:
            numbers = torch.randn(len(span.pages) * PAGE_SIZE, *tensor.shape[2:])
            numbers[span.start :] = torch.nan
            whole = torch.from_numpy(replace(span, tokens=[], start=len(numbers)).slots())
            slots[whole.to(device)] = indexable(numbers.to(device).to(dtype))
    return pool


def step_of(spans, rows, heads, spec, widest, device, gpu=None):
    layout = StepLayout(rows, len(spans), {0: Tiling.of(heads, spec, rows, widest, gpu or gpu_of(device))})
    return layout.view(torch.from_numpy(layout.pack(Batch(spans))).to(device))


def compare(device, spans, heads, spec, dtype, kv_dtype, *, softcap=None, sinks=None, padding=0, gpu=None):
    rows = sum(len(span.tokens) for span in spans)
    sizes = (heads, spec.key_size), (spec.kv_heads, spec.key_size), (spec.kv_heads, spec.value_size)
    inputs = [
        torch.randn(count, rows + padding, size).to(device, dtype).transpose(0, 1) for count, size in sizes
    ]
    for each in inputs:
        each[rows:] = torch.nan
    if spec.latent:
        inputs[2] = inputs[1][..., : spec.value_size]
    pool, scale = pool_with_context(spec, spans, kv_dtype, device), 2 * spec.key_size**-0.5
    widest = max(dtype, kv_dtype, key=lambda each: each.itemsize)
    step = step_of(spans, rows + padding, heads, spec, widest, device, gpu)

    value = None if spec.latent else inputs[2]
    query = write_cache(*inputs[:2], value, pool.layers[0], step.slots, HeadTransform())
    actual = attend(query, pool.layers[0], step, 0, scale, softcap, sinks)
    written = [tensor.view(torch.uint8).clone() for tensor in pool.layers[0].values()]
    layer = LayerInput(0, None, *(each[:rows].float() for each in inputs), scale, softcap, None, sinks)
    expected = TorchAttention(pool, Batch(spans)).attend(layer)

    for ours, theirs in zip(written, pool.layers[0].values(), strict=True):
        assert torch.equal(ours, theirs.view(torch.uint8))
    tolerance = TOLERANCES[dtype] * (3 if kv_dtype not in (dtype, FP8) and dtype != FP32 else 1)
    torch.testing.assert_close(actual[:rows].float(), expected, rtol=tolerance, atol=tolerance)
    assert not actual[rows:].any()
    return step


@pytest.mark.parametrize("seed", range(48))
def test_random_batches_equal_the_reference(device, seed):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    kv_heads, group, size = (
        dice.choice([1, 2, 3]),
        dice.choice([1, 2, 3, 4, 5, 7]),
        dice.choice([8, 16, 40, 64]),
    )
    spec = AttentionSpec(
        kv_heads, size, dice.choice([size, size, 24]), dice.choice([None, None, 1, 3, 70, 300])
    )
    dtype = dice.choice([BF16, FP16, FP32])
    compare(
        device,
        random_spans(dice, dice.randint(1, 3), dice.choice([5, 100, 700])),
        kv_heads * group,
        spec,
        dtype,
        dice.choice([dtype, dtype, FP8, FP16, FP32]),
        softcap=dice.choice([None, 3.0]),
        sinks=dice.choice([None, 3 * torch.randn(kv_heads * group, device=device)]),
        padding=dice.choice([0, 3]),
        gpu=Gpu(86, dice.choice([1, 4, 12])),
    )


@pytest.mark.parametrize(("heads", "size"), [(2, 96), (2, 128), (2, 256), (2, 512), (71, 16)])
def test_large_heads_and_large_groups_equal_the_reference(device, heads, size):
    torch.manual_seed(0)
    spans = random_spans(random.Random(size), 2, 200)
    compare(device, spans, heads, AttentionSpec(1, size, size, None), BF16, BF16)


@pytest.mark.parametrize(
    ("heads", "latent", "rotary", "dtype", "kv_dtype"),
    [(3, 32, 16, FP32, FP32), (5, 24, 6, FP16, FP8), (70, 16, 40, BF16, BF16), (2, 512, 64, BF16, BF16)],
)
def test_a_latent_cache_gives_the_front_of_its_keys_as_values(device, heads, latent, rotary, dtype, kv_dtype):
    torch.manual_seed(0)
    spec, spans = (
        AttentionSpec(1, latent + rotary, latent, None, True),
        random_spans(random.Random(heads), 2, 300),
    )
    compare(device, spans, heads, spec, dtype, kv_dtype, padding=1, gpu=Gpu(86, 12))


def test_queries_beyond_two_billion_numbers_are_refused():
    with pytest.raises(ValueError, match="lower --max-num-batched-tokens"):
        Tiling.of(128, AttentionSpec(1, 576, 512, None, True), 32768, BF16, Gpu(90, 132))


@pytest.mark.parametrize("window", [None, 4500])
def test_a_long_context_is_split_and_merged(device, window):
    torch.manual_seed(0)
    spans = [Span([0] * 4, 5200, range(pages_for(5204)), (ROOT, ROOT, 1))]
    spec, sinks = AttentionSpec(1, 16, 16, window), torch.tensor([9.0, -2.0], device=device)
    step = compare(device, spans, 2, spec, FP32, FP32, sinks=sinks, gpu=Gpu(90, 132))
    assert (step.plans[0].partials[:, 1] > 16).all()


@pytest.mark.parametrize("seed", range(6))
def test_a_sliding_layer_uses_its_own_pages_and_none_behind_the_window(device, seed):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    spec = AttentionSpec(1, 16, 16, dice.choice([1, 32, 33, 70, 300]))
    own = random_spans(dice, 3, 600)
    whole, rows = pool_with_context(spec, own, FP32, device), sum(len(span.tokens) for span in own)
    foreign = whole.pages
    side = SidePools(sliding_pages=foreign + 1, window=spec.window)
    pool, spans = KVPool([spec], 1, FP32, device, {}, side), []
    for name, tensor in pool.layers[0].items():
        tensor[:foreign], tensor[foreign] = whole.layers[0][name], torch.nan
    for span in own:
        behind = max(0, min(span.start, span.trunk) + 1 - spec.window) // PAGE_SIZE
        sliding = [foreign] * behind + span.pages[behind:]
        spans.append(replace(span, pages=[foreign] * len(sliding), sliding_pages=sliding))
    layout = StepLayout(rows + 2, 3, {0: Tiling.of(1, spec, rows + 2, FP32, Gpu(86, 12), slides=True)})
    step = layout.view(torch.from_numpy(layout.pack(Batch(spans))).to(device))
    inputs = torch.randn(3, rows + 2, 1, 16, device=device)

    query = write_cache(*inputs, pool.layers[0], step.slots_of(0), HeadTransform())
    actual = attend(query, pool.layers[0], step, 0, 0.5)

    expected = TorchAttention(whole, Batch(own)).attend(
        LayerInput(0, None, *inputs[:, :rows], 0.5, None, None)
    )
    torch.testing.assert_close(actual[:rows], expected, rtol=2e-5, atol=2e-5)
    for name, tensor in pool.layers[0].items():
        torch.testing.assert_close(tensor[:foreign], whole.layers[0][name], rtol=0, atol=0, equal_nan=True)
        assert tensor[foreign].isnan().all()


def test_a_tree_of_the_largest_size_equals_the_reference(device):
    dice = random.Random(0)
    parents = [dice.randrange(max(ROOT, node - 6), node) for node in range(256)]
    spans = [Span([0] * 257, 30, range(9), parents)]
    compare(device, spans, 1, AttentionSpec(1, 16, 16, 20), FP16, FP16, gpu=Gpu(86, 40))


def test_pages_beyond_two_billion_numbers_are_reached(device):
    spec, far = AttentionSpec(2, 64, 64, None), (1 << 31) // (PAGE_SIZE * 128) + 5
    pool, spans = KVPool([spec], far + 1, FP8, device, {}), [Span([0] * 3, 0, [far])]
    query, key, value = torch.randn(3, 3, 2, 64).to(device, FP16)
    step = step_of(spans, 3, 2, spec, FP16, device)
    write_cache(query, key, value, pool.layers[0], step.slots, HeadTransform())
    assert torch.equal(attend(query, pool.layers[0], step, 0, 1.0)[0], value[0].to(FP8).half())


def test_a_plan_keeps_within_the_grid_and_the_workspace_of_its_bucket():
    dice = random.Random(0)
    for _ in range(2000):
        spans = random_spans(dice, dice.choice([1, 2, 9]), dice.choice([40, 600, 9000]))
        rows = sum(len(span.tokens) for span in spans)
        spec = AttentionSpec(dice.choice([1, 8]), 64, 64, dice.choice([None, 500]))
        tiling = Tiling.of(8 * dice.choice([1, 5]), spec, rows, BF16, Gpu(86, dice.choice([1, 82, 132])))
        items, partials = plan(tiling, [PlacedSpan(span, 0, 0, 0) for span in spans])
        assert len(items) <= tiling.most_items(rows, len(spans))
        assert sum(count for count in partials[1::2] if count > 1) <= tiling.most_partials(rows)


@pytest.mark.parametrize("size", [16, 80])
@pytest.mark.parametrize("normed", [False, True])
def test_heads_are_normalised_and_rotated_as_transformers_does_it(device, size, normed):
    torch.manual_seed(0)
    spec, spans = AttentionSpec(2, size, size, None), [Span([0] * 21, 0, [0])]
    query, key, value = torch.randn(21, 7, size, device=device).split([3, 2, 2], dim=1)
    norms = torch.randn(2, size, device=device) if normed else (None, None)
    angles = 9 * torch.randn(21, size // 2, device=device)
    pool, slots = KVPool([spec], 1, FP32, device, {}), torch.from_numpy(Batch(spans).slots).int().to(device)
    transform = HeadTransform(*norms, 0.1, angles.cos(), angles.sin())

    actual = write_cache(query, key, value, pool.layers[0], slots, transform)

    if normed:
        query, key = (
            torch.rms_norm(x, [size], norm, 0.1) for x, norm in zip((query, key), norms, strict=True)
        )
    query, key = apply_rotary_pos_emb(query, key, angles.cos().repeat(1, 2), angles.sin().repeat(1, 2))
    torch.testing.assert_close(actual, query)
    torch.testing.assert_close(pool.layers[0]["keys"][0, :21], key)


def test_a_number_too_large_for_an_fp16_cache_is_limited(device):
    pool = KVPool([AttentionSpec(1, 16, 16, None)], 1, FP16, device, {})
    huge, slots = torch.full((1, 1, 16), -1e6, dtype=BF16, device=device), torch.zeros(1, device=device).int()
    write_cache(huge, huge, huge, pool.layers[0], slots, HeadTransform())
    assert (pool.layers[0]["values"][0, 0] == -65504).all()


def launch(heads, spec, rows, dtype, kv_dtype, *, softcap=None, sinks=False):
    meta, spans = torch.device("meta"), [Span([0], 0, [0])]
    pool = KVPool([spec], 64, kv_dtype, meta, {})
    step = step_of(spans, rows, heads, spec, max(dtype, kv_dtype, key=lambda each: each.itemsize), meta)
    query = torch.empty(rows, heads, spec.key_size, dtype=dtype, device=meta)
    key, value = (query.new_empty(rows, spec.kv_heads, size) for size in (spec.key_size, spec.value_size))
    norm, cos = torch.empty(spec.key_size, device=meta), torch.empty(rows, spec.key_size // 2, device=meta)
    value, transform = (
        (None, HeadTransform()) if spec.latent else (value, HeadTransform(norm, norm, 1e-6, cos, cos))
    )
    write_cache(query, key, value, pool.layers[0], step.slots, transform)
    attend(query, pool.layers[0], step, 0, 0.1, softcap, query.new_empty(heads) if sinks else None)


def launch_at_real_shapes():
    """The shapes of Llama and Qwen are compiled with their whole steps."""
    launch(32, AttentionSpec(8, 128, 128, None), 64, FP16, FP8)
    launch(64, AttentionSpec(8, 64, 64, 128), 64, BF16, BF16, sinks=True)  # gpt-oss
    launch(16, AttentionSpec(8, 256, 256, 4096), 64, BF16, BF16, softcap=50.0)  # Gemma 2
    launch(32, AttentionSpec(4, 512, 512, None), 64, BF16, BF16)  # Gemma 4
    launch(12, AttentionSpec(12, 64, 64, None), 64, FP32, FP32)  # GPT-2
    launch(8, AttentionSpec(4, 256, 256, 1024), 64, FP32, FP32)  # Gemma 3 with --dtype float32
    launch(128, AttentionSpec(1, 576, 512, None, latent=True), 64, BF16, BF16)  # DeepSeek V3


def test_the_kernels_compile_for_every_gpu():
    assert check_compiles(launch_at_real_shapes) == {"_attend", "_merge", "_write_cache"}
