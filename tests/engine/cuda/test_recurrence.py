"""The convolution and the scan of recurrent layers, against the reference backend's."""

import random
from types import SimpleNamespace

import pytest
import torch

from paceline_engine.backends.cuda.kernels.scan import recur
from paceline_engine.backends.cuda.plans.recurrence import tree_walk
from paceline_engine.backends.cuda.step import StepLayout
from paceline_engine.backends.reference import recurrence as reference
from paceline_engine.batch import Batch, Span
from paceline_engine.cache.pages import NO_STATE, StateUse
from paceline_engine.cache.specs import STATE_NODES, RecurrentSpec
from paceline_engine.models.mixers import Recurrence
from paceline_engine.tree import ROOT
from tests.engine.cuda.compiling import check_compiles
from tests.engine.running import branch

pytestmark = pytest.mark.triton

TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}


def spec_of(taps, heads, key_heads, key_size, value_size, delta):
    channels = 2 * key_heads * key_size + heads * value_size
    return RecurrentSpec(channels, taps, heads, key_heads, key_size, value_size, delta)


def layer_of(spec, limits=None):
    weight, bias = torch.randn(spec.channels, 1, spec.taps) / 2, torch.randn(spec.channels)
    rate, step_bias, skip = torch.randn(3, spec.heads)
    convolution = SimpleNamespace(weight=weight, bias=bias)
    return Recurrence(
        spec, convolution, [slice(None)], limits, rate=-rate.abs() / 9, step_bias=step_bias, skip=skip
    )


def step_of(spans, rows, most_spans, device):
    layout = StepLayout(rows, most_spans, {}, recurrent=True)
    return layout.view(torch.from_numpy(layout.pack(Batch(spans))).to(device))


def random_span(dice, free, shared):
    """It starts from zeros, from its own state or from a shared one, whose inputs are in any order."""
    nodes = dice.choice([0, 3, 9])
    parents = [dice.randrange(ROOT, node) for node in range(nodes)]
    target = dice.choice([free.pop()] * 4 + [NO_STATE])
    source = dice.choice([NO_STATE, shared, target, target, target])
    replayed = 0 if source == NO_STATE else dice.choice([0, 1, 4])
    cached = 0 if source == NO_STATE or not nodes else dice.choice([0, dice.randrange(nodes)])
    new = 0 if cached else dice.choice([0 if nodes else 1, 1, 2, 18])
    trunk, kept = 50 + replayed + new, dice.sample(range(13), replayed + cached)
    positions = dice.sample(range(51, trunk + 1), min(replayed + new, dice.randrange(3)))
    use = StateUse(source, target, kept, [(position, free.pop()) for position in positions])
    return Span([0] * (new + nodes - cached), trunk - new + cached, [], parents, state=use)


def compare(device, layer, spans, states, dtype, padding):
    """States that no span reads hold NaN, and all must end up as the reference leaves them."""
    spec, rows = layer.spec, sum(len(span.tokens) for span in spans)
    sources = [span.state.source for span in spans if span.state.source != NO_STATE]
    guarded = {}
    for name, shape in spec.state_shapes().items():
        guarded[name] = torch.full((1 + states + 1, *shape), torch.nan, device=device)
        guarded[name][1:-1][sources] = torch.randn(states, *shape, device=device)[sources]
    theirs = {name: tensor.clone() for name, tensor in guarded.items()}
    inputs = torch.randn(rows + padding, 3 + spec.input_size).to(device, dtype)[:, 3:]
    inputs[rows:] = torch.nan
    step = step_of(spans, rows + padding, len(spans) + padding, device)

    actual = recur(layer.to(device), {name: each[1:-1] for name, each in guarded.items()}, step, inputs)

    cache = {name: each[1:-1] for name, each in theirs.items()}
    expected = reference.recur(layer, cache, Batch(spans), inputs[:rows].float())
    assert actual.dtype == dtype
    torch.testing.assert_close(actual[:rows].float(), expected, rtol=TOLERANCES[dtype], atol=1e-4)
    assert not actual[rows:].any()
    for name in "history", "inputs":
        torch.testing.assert_close(guarded[name], theirs[name], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(guarded["matrices"], theirs["matrices"], rtol=1e-4, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("seed", range(18))
def test_random_batches_leave_the_outputs_and_states_of_the_reference(device, seed):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    taps, key_heads, group = dice.choice([2, 3, 4]), dice.choice([1, 2]), dice.choice([1, 3])
    sizes = dice.choice([(8, 16), (12, 5), (16, 24)])
    spec = spec_of(taps, key_heads * group, key_heads, *sizes, delta=seed % 3 == 1)
    spec = spec if seed % 3 else RecurrentSpec(dice.choice([24, 150]), taps)
    free = dice.sample(range(10), 10)
    shared = free.pop()
    spans = [random_span(dice, free, shared) for _ in range(dice.randint(2, 3))]
    layer = layer_of(spec, dice.choice([None, (0.3, 1.0)]))
    compare(device, layer, spans, 10, dice.choice(list(TOLERANCES)), dice.choice([0, 2]))


@pytest.mark.parametrize("delta", [False, True])
def test_strips_that_cross_heads_equal_the_reference(device, delta):
    torch.manual_seed(0)
    spans = [Span([0] * 3, 9, [], (ROOT, ROOT), state=StateUse(0, 0, [2]))]
    compare(device, layer_of(spec_of(4, 4, 2, 128, 20, delta)), spans, 1, torch.float32, 0)


def test_a_full_tree_with_cached_nodes_equals_the_reference(device):
    dice = random.Random(0)
    torch.manual_seed(0)
    parents = [dice.randrange(max(ROOT, node - 6), node) for node in range(STATE_NODES)]
    spans = [Span([0] * 12, 70, [], parents, state=StateUse(0, 0, dice.sample(range(STATE_NODES), 32)))]
    compare(device, layer_of(spec_of(4, 1, 1, 8, 8, True)), spans, 1, torch.float32, 0)


def test_a_walk_gives_each_new_node_the_state_of_its_parent():
    dice = random.Random(0)
    for _ in range(500):
        nodes, reach = range(dice.randint(1, STATE_NODES)), dice.choice([2, 5, 32])
        parents = tuple(dice.randrange(max(ROOT, node - reach), node) for node in nodes)
        cached, held, seen = dice.choice(nodes), [], set()
        visits = tree_walk(parents, cached)
        for node, again, descends in zip(visits[::3], visits[1::3], visits[2::3], strict=True):
            held = [] if again else held
            assert held == branch(nodes, parents, parents[node])
            held += [node] * descends
            seen.add(node)
        assert seen >= set(nodes[cached:])


def test_a_chain_with_leaves_along_it_is_walked_once():
    parents = (ROOT, ROOT, 0, 0, 0, 2, 2, 5)
    assert sorted(tree_walk(parents, 0)[::3]) == list(range(len(parents)))


@pytest.mark.parametrize(
    "span",
    [
        Span([0] * 34, 0, [], [ROOT] * 33, state=StateUse(target=0)),
        Span([0], 40, [], state=StateUse(0, 0, range(33))),
        Span([0], 40, [], state=StateUse(NO_STATE, 0, [1])),
        Span([0], 40, [], (ROOT, ROOT), state=StateUse(0, 0)),
    ],
)
def test_a_span_that_would_reach_outside_its_states_is_refused(span):
    with pytest.raises(ValueError, match="inputs"):
        step_of([span], 64, 1, torch.device("cpu"))


def launch_at_real_shapes():
    meta = torch.device("meta")
    for spec in (
        spec_of(4, 16, 16, 128, 128, True),  # Qwen3.5 2B
        spec_of(4, 48, 16, 128, 128, True),  # Qwen3.5 27B
        spec_of(4, 48, 1, 128, 64, False),  # Granite 4.0 H Tiny
        spec_of(4, 128, 8, 128, 64, False),  # Nemotron-H 8B
        spec_of(4, 128, 8, 128, 80, False),  # Nemotron Nano 9B v2
        RecurrentSpec(2048, 3),  # LFM2 1.2B
    ):
        cache = {name: torch.empty(8, *shape, device=meta) for name, shape in spec.state_shapes().items()}
        inputs = torch.empty(64, spec.input_size, dtype=torch.bfloat16, device=meta)
        recur(layer_of(spec).to(meta), cache, step_of([], 64, 8, meta), inputs)


def test_the_kernels_compile_for_every_gpu():
    assert check_compiles(launch_at_real_shapes) == {"_convolve", "_scan"}
