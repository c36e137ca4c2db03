import pytest
import torch
import torch.nn.functional as F

from paceline_engine.backends.cuda.kernels import products
from paceline_engine.backends.cuda.kernels.experts import apply_experts, route
from paceline_engine.backends.cuda.matrix import pack, pack_experts
from paceline_engine.quant.weight import Unstackable, columns
from tests.engine.cuda.compiling import check_compiles
from tests.engine.cuda.test_products import (
    BF16,
    FP16,
    FP32,
    META,
    dense,
    meta_weight,
    random_mxfp4,
    random_weight,
)

pytestmark = pytest.mark.triton


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def activate(both):
    gate, up = both.chunk(2, dim=1)
    return F.silu(gate) * up


def random_experts(kind, count, hidden=100, width=40, **options):
    return (
        [random_weight(kind, 2 * width, hidden, **options) for _ in range(count)],
        [random_weight(kind, hidden, width, **options) for _ in range(count)],
    )


def random_choices(rows, count, top_k):
    return torch.rand(rows, count).topk(top_k).indices


def check_experts(ups, downs, chosen, dtype, device, live=None):
    """Compares with transformers in fp32. The rows of padding hold NaN."""
    # Imported here, because each process that compiles kernels imports this module.
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    live = len(chosen) if live is None else live
    hidden, width = downs[0].shape
    config = MixtralConfig(hidden_size=hidden, intermediate_size=width, num_local_experts=len(ups))
    config._experts_implementation = "eager"
    module = MixtralExperts(config).requires_grad_(False)
    matrices = [pack_experts(iter(each), device, dtype) for each in (ups, downs)]
    for parameter, parts, matrix in zip(
        (module.gate_up_proj, module.down_proj), (ups, downs), matrices, strict=True
    ):
        parameter.copy_(torch.stack([dense(each, dtype) for each in parts]))
        assert all(
            torch.equal(matrix.dense(slice(None), at).cpu(), each) for at, each in enumerate(parameter)
        )
    x, weights = (torch.randn(len(chosen), hidden) / 2).to(dtype), torch.rand(chosen.shape).to(dtype)
    expected = module(x[:live].float(), chosen[:live].long(), weights[:live].float())
    x[live:] = weights[live:] = torch.nan
    live_rows = torch.tensor([live], dtype=torch.int32)
    routed = (each.to(device) for each in (chosen, weights, live_rows))
    result = apply_experts(x.to(device), *matrices, *routed, activate).cpu()
    assert result.dtype == dtype
    assert not result[live:].any()
    errors = (result[:live] - expected).norm(dim=1)
    assert (errors <= 4 * max(torch.finfo(dtype).eps, 1e-6) * expected.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("experts", "top_k", "normalize"),
    [(8, 2, True), (60, 4, False), (128, 8, True), (512, 10, False), (3, 3, True)],
)
def test_routing_matches_transformers(device, experts, top_k, normalize):
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralTopKRouter
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeTopKRouter

    sizes = {"hidden_size": 16, "num_experts_per_tok": top_k}
    if experts == 8:
        router = MixtralTopKRouter(MixtralConfig(num_local_experts=experts, **sizes))
    else:
        router = Qwen3MoeTopKRouter(Qwen3MoeConfig(num_experts=experts, norm_topk_prob=normalize, **sizes))
    router.requires_grad_(False).weight.normal_()
    x = torch.randn(5, 16)
    _, expected_weights, expected = router(x)
    chosen, weights = route(F.linear(x, router.weight).to(device), top_k, normalize)
    assert chosen.tolist() == expected.tolist()
    torch.testing.assert_close(weights.cpu(), expected_weights)


def test_any_row_is_routed_to_different_experts_that_exist(device):
    logits = torch.zeros(5, 6, dtype=BF16)
    logits[1], logits[2, 3], logits[3], logits[4, 5] = torch.nan, torch.nan, -torch.inf, torch.inf
    chosen, _ = route(logits.to(device), 4, True)
    assert all(len(set(row) & set(range(6))) == 4 for row in chosen.tolist())


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        (None, BF16, {}),
        (None, FP32, {}),
        ("int4 with zeros", BF16, {"size": 32, "act_order": True}),
        ("int4", FP32, {"size": 64}),
        ("fp4", BF16, {"size": 16}),
        ("int8 with zeros", FP16, {}),
        ("fp8", BF16, {}),
    ],
)
def test_experts_match_transformers(device, kind, dtype, options):
    check_experts(*random_experts(kind, 4, **options), random_choices(8, 4, 2), dtype, device, live=5)


@pytest.mark.parametrize(("rows", "live", "count", "top_k"), [(1, 1, 16, 3), (4, 0, 4, 2), (600, 590, 3, 2)])
def test_any_number_of_rows_is_sorted_by_expert(device, rows, live, count, top_k):
    chosen = random_choices(rows, count, top_k).int()
    check_experts(*random_experts(None, count, 32, 16), chosen, BF16, device, live)


def test_an_expert_may_be_chosen_by_far_more_rows_than_its_share(device):
    chosen = torch.tensor([[6, 1]] * 95 + [[7, 0]])
    check_experts(*random_experts(None, 16, 32, 16), chosen, BF16, device)


def test_experts_may_be_split_along_their_inputs(device, monkeypatch):
    monkeypatch.setattr(products, "_splits", lambda *arguments: 2)
    check_experts(*random_experts("fp4", 3, 260, 130, size=64), random_choices(2, 3, 2), BF16, device)


def test_experts_may_differ_in_all_but_their_kind(device):
    def unlike(outputs, inputs):
        return [
            random_weight("int8", outputs, inputs, 1000, BF16),
            random_weight("int8 with zeros", outputs, inputs, 32, FP16),
            columns(random_weight("int8", outputs, 3 * inputs, 50, FP16, act_order=True), slice(inputs)),
            random_weight("int8 with zeros", outputs, inputs, 128, FP16, act_order=True),
        ]

    check_experts(unlike(80, 250), unlike(250, 40), random_choices(2, 4, 4), BF16, device)


def test_experts_keep_e8m0_scales_only_if_all_have_them(device):
    ups = [random_mxfp4(80, 100) for _ in range(2)]
    downs = [random_mxfp4(100, 40), random_weight("fp4", 100, 40, 32, BF16)]
    assert [pack_experts(each, device, BF16).scales.dtype for each in (ups, downs)] == [torch.uint8, BF16]
    check_experts(ups, downs, random_choices(3, 2, 2), BF16, device)


@pytest.mark.parametrize("other", [None, "int8"])
def test_experts_of_different_kinds_are_refused(device, other):
    with pytest.raises(Unstackable):
        pack_experts([random_weight("int4", 8, 8), random_weight(other, 8, 8)], device, BF16)


def test_an_expert_is_read_once_if_a_live_row_chose_it_and_otherwise_never(device):
    if device.type == "cuda":
        pytest.skip("only the interpreter can watch memory")
    from tests.engine.cuda.interpreter import watching_memory

    gate_up, down = (pack_experts(each, device, BF16) for each in random_experts("fp4", 8, 128, 64))
    chosen = torch.tensor([[5, 0]] * 29 + [[5, 2]] + [[3, 7]] * 2)
    size, read = gate_up.codes[0].nbytes, [0] * 8

    def count(addresses, width):
        expert = (int(addresses.min()) - gate_up.codes.data_ptr()) // size
        if 0 <= expert < 8:
            read[expert] += addresses.size * width / size

    with watching_memory(count):
        x, live_rows = torch.randn(32, 128).to(BF16), torch.tensor([30], dtype=torch.int32)
        apply_experts(x, gate_up, down, chosen, torch.rand(32, 2), live_rows, activate)
    assert read == [1, 0, 1, 0, 0, 1, 0, 0]


def real_launches():
    """Each kind and each tile once: dense layers of Llama 3.1 8B and Qwen2.5 14B, Mixtral and Qwen3-MoE."""
    for weight, rows, dtype, out_dtype in [
        (meta_weight("fp4", 27648, 5120, 64, BF16), 16, BF16, None),
        (meta_weight("fp4", 5760, 2880, 32, torch.uint8), 8, BF16, None),  # MXFP4, in gpt-oss's shape
        (meta_weight("int8 with zeros", 6144, 4096, 32), 32, FP16, None),
        (meta_weight("fp8", 5120, 13824, 128, FP32), 128, BF16, None),
        (meta_weight("int4", 4096, 14336, 16), 2048, BF16, None),
        (meta_weight("int8", 4096, 4096), 16, FP32, None),
        (meta_weight(None, 128256, 4096), 512, BF16, FP32),
    ]:
        x = torch.empty(rows, weight.shape[1], dtype=dtype, device=META)
        products.multiply(x, pack(weight, None, META, dtype), out_dtype)
    for kind, count, top_k, hidden, width, rows in [
        ("int4 with zeros", 8, 2, 4096, 14336, 1),
        (None, 128, 8, 2048, 768, 512),
    ]:
        weights = (
            meta_weight(kind, *each, act_order=True) for each in ((2 * width, hidden), (hidden, width))
        )
        matrices = [pack_experts([each] * count, META, BF16) for each in weights]
        x, logits = (torch.empty(rows, size, dtype=BF16, device=META) for size in (hidden, count))
        live_rows = torch.empty(1, dtype=torch.int32, device=META)
        apply_experts(x, *matrices, *route(logits, top_k, True), live_rows, activate)


def test_dense_and_routed_products_compile_at_real_shapes():
    """They are checked together, because starting the processes takes as long as compiling."""
    assert check_compiles(real_launches) == {"_product", "_gather", "_widen", "_route", "_sort", "_combine"}
