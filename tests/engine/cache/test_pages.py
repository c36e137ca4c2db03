import random

import pytest

from paceline_engine.cache.pages import PAGE_SIZE, PageAllocator, PageTable

PROMPT = list(range(3 * PAGE_SIZE + 1))


def filled(allocator, tokens, salt=""):
    table = PageTable(allocator, salt)
    assert table.reserve(len(tokens))
    table.fill(tokens, len(tokens))
    return table


def reusable(allocator, tokens, salt=""):
    table = PageTable(allocator, salt)
    table.reuse(tokens)
    cached = table.cached
    table.release()
    return cached // PAGE_SIZE


def test_a_reservation_that_does_not_fit_changes_nothing():
    allocator = PageAllocator(2)
    table = filled(allocator, [1])
    assert not table.reserve(2 * PAGE_SIZE + 1)
    assert (table.pages, allocator.free) == ([0], 1)


def test_the_lowest_empty_page_is_taken_first():
    allocator = PageAllocator(9)
    assert [allocator.allocate() for _ in range(3)] == [0, 1, 2]
    allocator.release(0)
    allocator.release(2)
    assert [allocator.allocate() for _ in range(3)] == [0, 2, 3]


def test_only_whole_pages_of_a_common_prefix_are_reused_and_never_the_last_token():
    allocator = PageAllocator(9)
    filled(allocator, PROMPT).release()
    assert reusable(allocator, PROMPT) == 3
    assert reusable(allocator, PROMPT[:-1]) == 2
    assert reusable(allocator, [*PROMPT[:40], 7, *PROMPT[41:]]) == 1
    assert reusable(allocator, PROMPT[PAGE_SIZE:]) == 0


def test_salts_keep_prefixes_apart():
    allocator = PageAllocator(9)
    filled(allocator, PROMPT, "alice")
    assert [reusable(allocator, PROMPT, salt) for salt in ("alice", "bob", "")] == [3, 0, 0]


def test_nothing_is_kept_when_sharing_is_off():
    allocator = PageAllocator(9, share_prefixes=False)
    filled(allocator, PROMPT).release()
    assert allocator.idle == reusable(allocator, PROMPT) == 0


@pytest.mark.parametrize(("taken", "left"), [(1, [3, 3]), (2, [2, 3]), (4, [0, 3]), (5, [0, 2])])
def test_eviction_takes_empty_pages_and_then_the_oldest_prefix_from_its_end(taken, left):
    allocator = PageAllocator(7)
    for salt in "old", "new":
        filled(allocator, PROMPT, salt).release()
    assert PageTable(allocator).reserve(taken * PAGE_SIZE)
    assert [reusable(allocator, PROMPT, salt) for salt in ("old", "new")] == left


def test_a_commit_keeps_the_pages_of_the_tokens_and_kept_nodes_and_moves_only_what_is_out_of_place():
    allocator = PageAllocator(9)
    table = filled(allocator, PROMPT[:29])
    table.reserve(3 * PAGE_SIZE)
    table.commit(PROMPT[:31], [0, 2], keep=[5, 40])
    assert (table.cached, table.pages, allocator.moves) == (31, [0, 1], {30: 31, 31: 34, 32: 69})


@pytest.mark.parametrize("seed", range(10))
def test_under_any_use_pages_add_up_and_hold_what_their_tables_expect(seed):
    """Moves stay queued until the next step, while pages are released, reallocated and shared."""
    rng, allocator = random.Random(seed), PageAllocator(14)
    memory, live, hits = {}, [], 0  # memory: the salt and prefix that each slot was computed from
    trees = {}  # what each table's nodes were computed from; None for a wrong guess

    def slot(table, index):
        return table.pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE

    def moved():
        return memory | {to: memory[source] for to, source in allocator.moves.items()}

    for _ in range(600):
        if len(live) < 4:
            tokens = [token for _ in range(rng.randint(1, 5)) for token in [rng.randrange(2)] * 24]
            salt = rng.choice("ab")
            live.append((PageTable(allocator, salt), salt, tuple(tokens)))
        table, salt, tokens = entry = rng.choice(live)
        if (tree := trees.pop(table, [])) and rng.random() < 0.9:
            path = [node for node, right in enumerate(tree) if right][: rng.randint(0, 8)]
            keep = [node for node in range(max(path, default=-1) + 1, len(tree)) if tree[node] or node % 2]
            table.commit(tokens[: table.cached + len(path)], path, keep)
            trees[table] = [tree[node] for node in keep]
        else:
            before = table.cached
            table.reuse(tokens)
            hits += table.cached > before
            end = min(len(tokens), table.cached + rng.choice([1, 32, 64]))
            if end > table.cached and table.reserve(end + 20):
                memory = moved()
                allocator.moves.clear()
                prefixes = ((salt, tokens[: index + 1]) for index in range(table.cached, len(tokens)))
                rows = [next(prefixes) for _ in range(table.cached, end)]
                trees[table] = [next(prefixes, None) if rng.random() < 0.6 else None for _ in range(20)]
                for index, row in enumerate(rows + trees[table], table.cached):
                    memory[slot(table, index)] = row
                table.fill(tokens, end)
            else:
                table.release()
                if rng.random() < 0.8:
                    live.remove(entry)

        assert allocator.used == len({page for table, _, _ in live for page in table.pages})
        assert allocator.idle <= allocator.free == allocator.total - allocator.used
        seen = moved()
        for table, salt, tokens in live:
            rows = [(salt, tokens[: index + 1]) for index in range(table.cached)] + trees.get(table, [])
            assert [seen[slot(table, index)] for index in range(len(rows))] == rows
    for table, _, _ in live:
        table.release()
    assert hits
    assert sorted(allocator.allocate() for _ in range(allocator.free)) == list(range(14))
