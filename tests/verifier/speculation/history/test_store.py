import gc
import random
import tracemalloc
from collections import Counter

import pytest

from paceline_verifier.speculation.history.segment import CONTEXT, LEAST_MATCH, search
from paceline_verifier.speculation.history.store import Exchange, Store, salt_key

ALL = 10**9
BYTES_PER_TOKEN = 16  # as the manual says
NEXT = 1  # a depth


def text_of(length, seed=0):
    return random.Random(seed).choices(range(50_000), k=length)


def remembers(store, text, salt=b"s"):
    return (CONTEXT, text[-1:]) in search(store.segments(salt), text[:-1], NEXT, ALL)


def common_ending(first, second):
    pairs = list(zip(first[::-1], second[::-1], strict=False))[:CONTEXT]
    return next((back for back, (one, other) in enumerate(pairs) if one != other), len(pairs))


class Reference:
    """Lists each kept token with the text before it, and learns from the store only which were evicted."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.kept = []  # (the context, the token), oldest first

    def add(self, prompt, answer):
        text, seen = (*prompt, *answer), set(self.kept)
        for at in range(max(0, len(prompt) - self.capacity // 2), len(text)):
            entry = text[max(0, at - CONTEXT) : at], text[at]
            if at >= len(prompt) or entry not in seen:
                self.kept.append(entry)
                seen.add(entry)

    def evict(self, store, salt):
        """Within a salt the oldest go first, so the newest are what is left."""
        left = sum(len(segment.order) for segment in store.segments(salt))
        assert left <= len(self.kept)
        evicted, self.kept = len(self.kept) - left, self.kept[len(self.kept) - left :]
        return evicted

    def matches(self, tokens):
        found = ((common_ending(context, tokens), token) for context, token in self.kept)
        return Counter(each for each in found if each[0] >= LEAST_MATCH)


def edited(rng, texts, alphabet):
    """Pieces of earlier texts, between a few new tokens."""
    text = []
    for _ in range(rng.randint(1, 3)):
        source = rng.choice(texts)
        start = rng.choice([0, rng.randrange(len(source))])
        text += source[start : start + rng.randint(0, 70)] + rng.choices(alphabet, k=rng.randint(1, 6))
    return text


@pytest.mark.parametrize("capacity", [900, 3000, 1_000_000])
@pytest.mark.parametrize("seed", range(3))
def test_a_search_finds_what_brute_force_finds_in_the_text_that_is_left(seed, capacity):
    rng = random.Random(seed)
    alphabet = [0, 1, 255, 256, 65536, 200_000][: 2 + 2 * seed]  # these differ in each of their bytes
    store, texts, evicted = Store(capacity), [rng.choices(alphabet, k=80)], 0
    references = {salt: Reference(capacity) for salt in (b"a", b"b")}
    written = dict.fromkeys(references, "")
    for _ in range(40):
        salt, prompt = rng.choice(list(references)), edited(rng, texts, alphabet)
        answer = edited(rng, texts, alphabet)
        texts.append(prompt + answer)
        written[salt] += "".join(map(chr, prompt + answer)) + "|"
        store.add(Exchange(salt.decode(), salt, prompt, answer))
        references[salt].add(prompt, answer)
        evicted += sum(reference.evict(store, each) for each, reference in references.items())
        assert store.used <= capacity

        source = rng.choice(texts)
        tokens, segments = source[: rng.randint(1, len(source))], store.segments(salt)
        expected = references[salt].matches(tokens)
        assert Counter((length, *after) for length, after in search(segments, tokens, NEXT, ALL)) == expected
        best = search(segments, tokens, 9, 5)
        assert [each.length for each in best] == sorted((n for n, _ in expected.elements()), reverse=True)[:5]
        assert all("".join(map(chr, tokens[-length:] + after)) in written[salt] for length, after in best)
    assert bool(evicted) == (capacity < 1_000_000)


def test_a_continuation_runs_from_the_prompt_to_the_answers_end():
    store = Store(10_000)
    store.add(Exchange("", b"s", [1, 2, 3], [4, 5]))
    store.add(Exchange("", b"s", [6, 7], [8]))
    assert search(store.segments(b"s"), [9, 1, 2], 16, ALL) == [(2, [3, 4, 5])]


def test_of_equal_matches_the_newest_come_first():
    store, prompt = Store(100_000), text_of(50)
    for answer in range(30):
        store.add(Exchange("", b"s", prompt, [answer]))
    assert [after for _, after in search(store.segments(b"s"), prompt, NEXT, 3)] == [[29], [28], [27]]


def test_a_repeated_system_prompt_is_kept_once():
    store, system = Store(1_000_000), text_of(5000)
    for number in range(20):
        store.add(Exchange("", b"s", [number, *system, number], [number] * 10))
    assert len(system) < store.used < len(system) + 20 * 150


def test_a_growing_chat_is_kept_once():
    store, chat = Store(1_000_000), text_of(8000)
    for end in range(400, len(chat) + 1, 400):
        store.add(Exchange("", b"s", chat[: end - 200], chat[end - 200 : end]))
    assert len(chat) < store.used < 1.25 * len(chat)


@pytest.mark.parametrize("salt_of", [lambda _: "one", str, lambda number: f"shared {number % 2}"])
def test_a_flood_from_one_tenant_leaves_a_smaller_tenants_text(salt_of):
    store, text = Store(8000), text_of(2000)
    store.add(Exchange("small", b"s", text[:1000], text[1000:]))
    store.add(Exchange("small", salt_key("shared 0"), [1], [2]))
    for number in range(100):
        store.add(Exchange("flood", salt_key(salt_of(number)), text_of(300, number + 1), [1]))
    assert remembers(store, text[:100])
    assert remembers(store, text)
    assert remembers(store, text_of(300, 100), salt_key(salt_of(99)))
    assert not remembers(store, text_of(300, 51), salt_key(salt_of(50)))


def test_many_tenants_under_one_salt_all_keep_their_text():
    store = Store(100_000)
    for tenant in range(60):
        store.add(Exchange(str(tenant), b"s", text_of(50, tenant), [1]))
    assert all(remembers(store, text_of(50, tenant)) for tenant in range(60))


@pytest.mark.parametrize(("salts", "length"), [(150, 1), (1, 500), (10, 500)])
def test_memory_stays_within_the_bound_however_many_salts_there_are(salts, length):
    capacity, texts = 10_000, [text_of(length, number) for number in range(max(salts, 50))]
    Store(capacity).add(Exchange("", b"", [1, 2], [3]))  # numpy imports some modules on first use
    tracemalloc.start()
    try:
        store = Store(capacity)
        for number, text in enumerate(texts):
            store.add(Exchange("", salt_key(f"{number % salts:>1024}"), text, [1]))
        gc.collect(0)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.3 < held / (BYTES_PER_TOKEN * capacity) <= 1


def test_of_a_prompt_longer_than_the_bound_the_end_is_kept_with_the_answer():
    store, text = Store(4000), text_of(20_000)
    store.add(Exchange("", b"s", text[:-100], text[-100:]))
    assert [remembers(store, text[:end]) for end in (10_000, 19_000, 20_000)] == [False, True, True]


def test_a_bound_too_small_for_anything_keeps_nothing():
    store = Store(1)
    store.add(Exchange("", b"s", [1, 2, 3], [4]))
    assert (store.used, store.segments(b"s")) == (0, ())


def test_a_long_prompt_fills_whole_segments_so_that_a_search_reads_few():
    store = Store(80_000)  # in segments of up to 10,000
    store.add(Exchange("", b"s", text_of(39_000), [1]))
    assert len(store.segments(b"s")) == 4
