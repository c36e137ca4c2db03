"""The device's sampler against the host's."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from scipy import stats

from paceline_engine.backends.cuda.kernels.sampling import gumbel
from paceline_engine.backends.cuda.sampling import DeviceSampler
from paceline_engine.backends.cuda.uploads import Uploads
from paceline_engine.batch import StepOutput
from paceline_engine.drafting import rejection
from paceline_engine.grammar.protocol import CompilerBusy, GrammarError
from paceline_engine.sampling import noise
from paceline_engine.sampling.processors import LogitsProcessors, Penalties
from paceline_engine.sampling.sampler import Sampling, UnusableLogits, distribution
from paceline_engine.sampling.samples import HostSamples, SampleRequest
from paceline_engine.tree import Distribution, Tree

pytestmark = pytest.mark.triton

SMALL, LARGE = 290, 9000  # one chunk, and five
GREEDY, WARM, FILTERED = Sampling(), Sampling(0.8, key=5), Sampling(1.3, 20, 0.8, key=6)
TREE = Tree((7, 9, 7, 7), (-1, -1, 0, 2), (1.0,) * 4)
ENDS = (3, 40)
PENALTIES = Penalties(1.3, 0.4, 0.7, {7: 9.0, 9: 8.0, 11: -100.0, 10**6: 5.0})


class Masks:
    """Stands for `Grammar`. It has the states in `known`, by their paths from the start of the output."""

    def __init__(self, known=()):
        self.known, self.pushed = dict(known), ()

    def allowed(self, path=()):
        state = self.known.get((*self.pushed, *path), GrammarError("its mask has not been computed"))
        if isinstance(state, Exception):
            raise type(state)(*state.args)
        tokens, whole = state
        return np.isin(np.arange(LARGE + 24), tokens), whole


def random_logits(rows, size, seed=0):
    return np.random.default_rng(seed).normal(0, 3, (rows, size)).astype(np.float32)


def request_of(how=WARM, paths=((),), penalties=None, grammar=None, prompt=(), output=(), **options):
    processors = LogitsProcessors(penalties or Penalties(), prompt, ENDS, grammar)
    for token in output:
        processors.push(token)
    return SampleRequest(how, processors, 17, paths, **options)


def stepped(device, spans, sampler=None):
    """For each span, given as logits and a request: its samples on the device, and on the host."""
    ends = np.cumsum([len(logits) for logits, _ in spans]).tolist()
    rows = [range(end - len(logits), end) for end, (logits, _) in zip(ends, spans, strict=True)]
    # A column slice, beside values that would win if they were read.
    padded = np.pad(np.concatenate([logits for logits, _ in spans]), ((0, 0), (0, 6)), constant_values=99)
    whole = torch.tensor(padded, device=device)
    sample = (sampler or DeviceSampler(device, Uploads(device))).prepare([each for _, each in spans], rows)
    found = sample(StepOutput(whole[:, :-6], rows))
    np.testing.assert_array_equal(whole.cpu(), padded)
    return [(samples, HostSamples(*span)) for samples, span in zip(found, spans, strict=True)]


def assert_same_top(actual, expected, row):
    found, wanted = actual.top(row), expected.top(row)
    assert [token for token, _ in found] == [token for token, _ in wanted], (expected.request, row)
    assert dict(found) == pytest.approx(dict(wanted), rel=2e-4, abs=1e-30), (expected.request, row)


def assert_same_tops(pairs):
    for actual, expected in pairs:
        for row in range(len(expected.request.paths)):
            assert_same_top(actual, expected, row)


def assert_same_logprob(actual, expected):
    found, wanted = ((each, *each.alternatives) for each in (actual, expected))
    assert [each.token for each in found] == [each.token for each in wanted]
    assert [each.value for each in found] == pytest.approx([each.value for each in wanted], abs=1e-5)


@triton.jit
def write_noise(stream, found, first, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(found + at, gumbel(first + at, stream))


def device_noise(device, key, position, first, size):
    stream = torch.tensor(np.array([noise.noise_stream(key, position)], "u8").view("i4"), device=device)
    write_noise[(1,)](stream, found := torch.empty(size, device=device), first, size)
    return found.cpu().numpy()


def test_the_noise_matches_the_golden_vectors_and_the_host_in_both_tails(device):
    near, far = device_noise(device, 0, 0, 0, 4), device_noise(device, 2**64 - 1, 4096, 149_997, 4)
    np.testing.assert_allclose(near[:3], [0.837891385, -0.926754495, -0.553562284], atol=1e-6)
    np.testing.assert_allclose(far[:3], [-0.358293279, -0.027241409, -0.911420695], atol=1e-6)
    expected = noise.gumbel(9, 3, 2**14)
    assert expected.max() > 8
    np.testing.assert_allclose(device_noise(device, 9, 3, 0, 2**14), expected, atol=2e-6, rtol=0)


@pytest.mark.parametrize(("size", "cases"), [(1, 4), (33, 20), (SMALL, 40), (4096, 8), (LARGE, 36)])
def test_a_mixed_batch_is_sampled_as_on_the_host(device, size, cases):
    rng, spans = np.random.default_rng(size), []
    for case in range(cases):
        logits = random_logits(1 + case % 2, size, case) + np.float32(rng.choice([0, 0, -40, 25]))
        if case % 3 == 0:
            logits = logits.round()  # ties, at the filters' edges too
        if case % 4 == 0:
            logits[:, rng.random(size) < 0.7] = -np.inf
        how = Sampling(
            float(rng.choice([0, 0.1, 0.7, 1, 2, 1e6])),
            int(rng.choice([0, 0, 1, 3, 50, 200, size, 2**32])),
            float(rng.choice([1, 1, 0, 1e-9, 0.51, 0.93])),
            int(rng.integers(2**64, dtype=np.uint64)),
            float(rng.choice([0, 0, 0, 0.02, 1])),
        )
        count, known = int(rng.choice([1, 4, 8])), [None, None, size // 2 + 1, size + 99][rng.integers(4)]
        spans.append((logits, request_of(how, [(1,) * (case % 5)], count=count, vocabulary_size=known)))
    assert_same_tops(stepped(device, spans))


@pytest.mark.parametrize(
    "how",
    [
        Sampling(1, top_k=5),
        Sampling(1, top_k=128),
        Sampling(1, top_k=3000),
        Sampling(1, top_p=0.9),
        Sampling(3, top_p=0.99),
        Sampling(1, min_p=0.01),
        Sampling(2, 500, 0.7),
        Sampling(2, 500, 0.9, min_p=0.1),
    ],
    ids=str,
)
def test_a_filter_keeps_exactly_the_hosts_tokens(device, how):
    """The logits of the second row differ only in their last bits, so it takes every pass to part them."""
    logits = random_logits(2, LARGE)
    logits[1] = 1 + np.random.default_rng(0).permutation(LARGE) * 2.0**-23
    ((samples, _),) = stepped(device, [(logits, request_of(how, [(), ()]))])
    for row in range(2):
        kept = samples.split(row, range(LARGE)).probabilities[:-1] > 0
        np.testing.assert_array_equal(kept, distribution(logits[row], how) > 0)


def test_ties_across_chunks_go_to_the_lower_token_and_masked_tokens_are_left_out(device):
    logits = np.full((1, LARGE), -np.inf, np.float32)
    logits[0, [8999, 4096, 5, 4095, 8200]] = 0.0, -0.0, -1, -0.0, 0.0
    ((samples, _),) = stepped(device, [(logits, request_of(GREEDY, count=16))])
    assert [token for token, _ in samples.top(0)] == [4095, 4096, 8200, 8999, 5]


def test_extreme_temperatures(device):
    logits = random_logits(1, LARGE)
    logits[:, ::2] = -np.inf
    hows = [Sampling(each, top_p=p, key=3) for each in (1e-6, 1e-5, 1e30, np.inf) for p in (1, 0.9)]
    assert_same_tops(stepped(device, [(logits, request_of(how, count=3)) for how in hows]))


def test_unusable_logits_give_nothing_and_leave_other_rows_alone(device):
    logits = random_logits(5, 4100)
    logits[0, 0], logits[1, -1], logits[2, 9], logits[3] = np.nan, -np.nan, np.inf, -np.inf
    pairs = stepped(device, [(logits, request_of(how, [()] * 5, logprobs=1)) for how in (GREEDY, FILTERED)])
    assert_same_tops(pairs)
    samples = pairs[1][0]
    for row in range(4):
        assert samples.top(row) == []
        assert samples.split(row, [1]) is samples.sparse_distribution(row, 2) is None
        with pytest.raises(UnusableLogits):
            samples.logprob(row, 1, 1)


def test_penalties_follow_each_rows_path_and_the_output_from_step_to_step(device):
    rng, sampler = np.random.default_rng(0), DeviceSampler(device, Uploads(device))
    prompt = [*rng.integers(0, 2500, 2000).tolist(), 10**6]  # more entries than one program takes
    kinds = PENALTIES, Penalties(), Penalties(0.5), Penalties(logit_bias={5: 20}), Penalties(1, -2, -1)
    requests = [request_of(GREEDY, TREE.paths()[:4], each, prompt=prompt, count=4) for each in kinds]
    for step in range(2):
        logits = random_logits(5, 2400, step)
        pairs = stepped(device, [(logits, request) for request in requests], sampler)
        assert_same_tops(pairs)
        for actual, expected in pairs:
            found, wanted = (each.split(3, range(2400)).probabilities for each in (actual, expected))
            np.testing.assert_allclose(found, wanted, rtol=1e-12)
            for token in [9, 9, *rng.integers(0, 2500, 100).tolist()]:
                actual.request.processors.push(token)


def test_a_heads_narrow_logits_take_penalties_and_masks_for_the_whole_vocabulary(device):
    """The last mask allows only tokens that the head cannot draft."""
    logits, spans = random_logits(1, 128), []
    logits[:, np.arange(128) % 3 != 1] = -np.inf
    for allowed in None, [7, 9, 31, 100, 200], [9, 200]:
        grammar = allowed and Masks({(): (allowed, False)})
        options = {"prompt": [7, 127, 128, 250], "count": 4, "optional_grammar": True}
        spans += [
            (logits, request_of(how, [()], PENALTIES, grammar, **options)) for how in (GREEDY, FILTERED)
        ]
    pairs = stepped(device, spans)
    assert_same_tops(pairs)
    assert {token for token, _ in pairs[2][0].top(0)} == {7, 31, 100}


def test_min_tokens_bans_the_end_tokens_unless_nothing_else_is_left(device):
    logits = random_logits(3, SMALL)
    logits[:, ENDS] = 30, 31
    logits[1, np.isin(np.arange(SMALL), ENDS, invert=True)] = -np.inf
    request = request_of(WARM, [(), (), (5,)], Penalties(min_tokens=2), output=[1], count=2)
    pairs = stepped(device, [(logits, request)])
    assert_same_tops(pairs)
    assert [pairs[0][0].top(row)[0][0] in ENDS for row in range(3)] == [False, True, True]


@pytest.mark.parametrize("late", [False, True], ids=["masks before the step", "masks after it"])
@pytest.mark.parametrize("optional", [False, True], ids=["target", "draft"])
def test_grammar_masks_their_end_rule_and_their_errors(device, late, optional):
    some = [31, 32, 63, 100, 289]
    usable = {(): (some, False), (1,): (some, True), (2,): ([], True), (1, 1): (some, True)}
    errors = {(3,): ([], False), (4,): ([SMALL + 1], False), (5,): CompilerBusy("busy")}
    grammar, paths = Masks({} if late else usable | errors), [*usable, *errors, (6,)]
    logits = random_logits(len(paths), SMALL)
    logits[:, ENDS[0]], logits[0, 50] = 12, np.nan
    penalties = replace(PENALTIES, min_tokens=2)
    request = request_of(
        replace(WARM, top_k=3), paths, penalties, grammar, count=2, optional_grammar=optional
    )
    ((actual, expected),) = stepped(device, [(logits, request)])
    grammar.known = usable | errors
    for row in range(len(paths)):
        if optional or row < len(usable):
            assert_same_top(actual, expected, row)
            continue
        with pytest.raises(GrammarError) as wanted:
            expected.top(row)
        with pytest.raises(GrammarError) as found:
            actual.top(row)
        assert repr(found.value) == repr(wanted.value)


@pytest.mark.parametrize("how", [GREEDY, WARM, Sampling(3, min_p=0.5, key=1)], ids=str)
@pytest.mark.parametrize("tokens_only", [False, True])
def test_masks_may_come_one_at_a_time_as_a_path_is_committed(device, how, tokens_only):
    logits, grammar, paths = random_logits(5, SMALL), Masks(), [(7,) * depth for depth in range(5)]
    logits[:, 200] = 17, 0, 17, 17, 17  # mostly the winner without a mask, and allowed in rows 2 and 4
    request = request_of(how, paths, PENALTIES, grammar, tokens_only=tokens_only, logprobs=2)
    ((actual, expected),) = stepped(device, [(logits, request)])
    for row, path in enumerate(paths):
        grammar.known = {path: (range(row % 2, SMALL, 2) if row else range(100), False)}
        token = expected.top(row)[0][0]
        assert actual.top(row)[0][0] == token
        if not tokens_only:
            assert_same_top(actual, expected, row)
        assert_same_logprob(actual.logprob(row, token, 2), expected.logprob(row, token, 2))
        grammar.pushed += (7,)
        request.processors.push(7)


@pytest.mark.parametrize("how", [Sampling(1, top_k=2), Sampling(1, min_p=0.9)], ids=str)
def test_a_late_mask_that_allows_the_winner_can_still_change_it_under_a_filter(device, how):
    logits, grammar = np.zeros((1, SMALL), np.float32), Masks()
    logits[:, [10, 20]] = 0.1, 0.15  # without token 20, each filter keeps more
    spans = [
        (logits, request_of(replace(how, key=key), grammar=grammar, tokens_only=True)) for key in range(4)
    ]
    pairs = stepped(device, spans)
    grammar.known = {(): (range(20), False)}
    found, wanted = ([pair[side].top(0)[0][0] for pair in pairs] for side in range(2))
    assert found == wanted != [10] * 4


@pytest.mark.parametrize("announced", [None, 0, 20])
def test_logprobs_are_of_the_whole_raw_row(device, announced):
    logits = random_logits(4, 4200).round(1)
    logits[:, 2], logits[:, -1] = -np.inf, 14
    request = request_of(WARM, [(), (7,)], PENALTIES, vocabulary_size=4000, logprobs=announced)
    _, (actual, expected) = stepped(device, [(logits[:1], request_of()), (logits, request)])
    for row, token, alternatives in (0, 2, 0), (1, 4199, 3), (1, expected.top(1)[0][0], announced or 0):
        assert_same_logprob(*(each.logprob(row, token, alternatives) for each in (actual, expected)))
    scored = (each.prompt_logprobs(1, [2, 4150, 8], announced or 0) for each in (actual, expected))
    for pair in zip(*scored, strict=True):
        assert_same_logprob(*pair)


def test_rejection_sampling_reads_the_hosts_distributions(device):
    grammar = Masks({(): (range(0, SMALL, 3), True)})
    request = request_of(FILTERED, [(), (7,)], PENALTIES, grammar, output=[9], optional_grammar=True)
    ((actual, expected),) = stepped(device, [(random_logits(2, SMALL), request)])
    for row in range(2):
        found, wanted = (each.sparse_distribution(row, 64) for each in (actual, expected))
        assert found == wanted
        for named in [], [*wanted.tokens[:3], 11]:
            found, wanted_split = (each.split(row, named).probabilities for each in (actual, expected))
            np.testing.assert_allclose(found, wanted_split, rtol=1e-12)
    with pytest.raises(IndexError):
        actual.split(0, [SMALL])


def test_rejection_sampling_gives_the_targets_distribution(device):
    logits, how, draws = (
        np.tile(np.linspace(1, -1, 8, dtype=np.float32), (2, 1)),
        Sampling(0.7, top_k=6),
        2000,
    )
    ((samples, _),) = stepped(device, [(logits, request_of(how, [(), (0,)]))])
    draft, tokens = Distribution((1, 4), (0.5, 0.5)), []
    for token in np.random.default_rng().choice(draft.tokens, draws).tolist():
        tokens.append(next(rejection.accept(samples, Tree.chain([token], [0.5]), [draft]))[0])
    assert max(tokens) == 5
    # The draws take no seed, so correct code fails with this chance.
    assert stats.chisquare(np.bincount(tokens), distribution(logits[0], how)[:6] * draws).pvalue > 1e-7


def test_the_logits_are_freed_with_their_samples_and_need_no_collection(device):
    output = StepOutput(torch.zeros(1, SMALL, device=device), [range(1)])
    request = request_of(grammar=Masks(), optional_grammar=True)
    (samples,) = DeviceSampler(device, Uploads(device)).prepare([request], output.rows)(output)
    samples.sparse_distribution(0, 2)
    gc.collect()  # the interpreter's own cycles
    logits = weakref.ref(output.logits)
    del samples, output
    assert logits() is None
