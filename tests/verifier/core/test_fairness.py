"""Tenants in one scheduler."""

import asyncio
import random
import threading
from collections import Counter

import pytest

from paceline_engine.cache.pages import PAGE_SIZE, PageAllocator
from paceline_verifier.core.fairness import TenantThreads, has_place
from paceline_verifier.core.scheduler import Scheduler
from tests.services.eventually import eventually
from tests.verifier.core.test_scheduler import step
from tests.verifier.sequences import sequence_of


def add(scheduler, allocator, tenant, count=1, length=4, max_tokens=1000):
    sequences = [
        sequence_of([index] * length, allocator, max_tokens, tenant=tenant, cache_salt=tenant)
        for index in range(count)
    ]
    for sequence in sequences:
        scheduler.add(sequence)
    return sequences


@pytest.mark.parametrize(
    ("places", "pages", "count", "length"),
    [
        pytest.param(8, 999, 128, 4, id="every place"),
        pytest.param(1, 999, 1, 4, id="the only place"),
        pytest.param(64, 8, 128, 4, id="every page"),
        pytest.param(64, 8, 1, 7 * PAGE_SIZE + 1, id="every page in one sequence"),
        pytest.param(64, 9999, 32, 4000, id="all the prefill"),
    ],
)
def test_a_short_request_gets_its_token_in_the_next_step_whatever_another_tenant_holds(
    places, pages, count, length
):
    scheduler, allocator = Scheduler(places, 512), PageAllocator(pages)
    add(scheduler, allocator, "large", count, length)
    for _ in range(5):
        step(scheduler, 64)
    (short,) = add(scheduler, allocator, "small", length=20, max_tokens=1)
    step(scheduler, 64)
    assert short.finish_reason == "length"


def test_tenants_that_want_more_end_with_equal_shares_and_then_stay_put():
    scheduler, allocator = Scheduler(12, 512), PageAllocator(999)
    for tenant, count in {"a": 50, "b": 50, "c": 2}.items():
        add(scheduler, allocator, tenant, count)
        step(scheduler)
    preemptions = scheduler.preemptions
    for _ in range(200):
        assert Counter(each.tenant for each in step(scheduler)) == {"a": 5, "b": 5, "c": 2}
    assert scheduler.preemptions == preemptions


def test_prefill_is_shared_equally_and_what_one_tenant_leaves_goes_to_the_others():
    scheduler, allocator = Scheduler(64, 512), PageAllocator(999)
    lengths = {"a": 900, "b": 900, "c": 10}
    first = {
        name: add(scheduler, allocator, name, 1 + 9 * (name == "a"), lengths[name])[0] for name in lengths
    }
    assert step(scheduler, 90) == {first["a"]: 40, first["b"]: 40, first["c"]: 10}


def test_with_room_for_one_tenants_take_long_turns():
    scheduler, allocator = Scheduler(1, 512), PageAllocator(999)
    one, other = (add(scheduler, allocator, tenant)[0] for tenant in "ab")
    for _ in range(1000):
        step(scheduler)
    assert min(one.produced, other.produced) > 450
    assert scheduler.preemptions < 20


def test_a_run_of_short_requests_does_not_starve_a_long_one():
    scheduler, allocator = Scheduler(1, 512), PageAllocator(99, share_prefixes=False)
    (long,) = add(scheduler, allocator, "a", length=300, max_tokens=200)
    for _ in range(2000):
        step(scheduler, 64)
        scheduler.remove_finished()
        if "b" not in scheduler.open_choices:
            add(scheduler, allocator, "b", max_tokens=3)
    assert long.finish_reason == "length"


def test_under_any_mix_the_limits_hold_all_requests_end_and_all_pages_come_back():
    for seed in range(200):
        dice = random.Random(seed)
        allocator, most = PageAllocator(dice.randint(6, 14), share_prefixes=seed % 4 > 0), dice.randint(1, 6)
        scheduler = Scheduler(most, budget := dice.choice([8, 200]))
        sequences = [
            sequence_of(
                [dice.randrange(2)] * dice.randint(1, 90), allocator, dice.randint(1, 90), tenant=tenant
            )
            for tenant in dice.choices("aaabc", k=12)
        ]
        arriving = list(sequences)
        for _ in range(5000):
            if arriving and dice.random() < 0.3:
                scheduler.add(arriving.pop())
            scheduler.remove_finished()
            has_work = bool(scheduler.open_choices)
            if not (has_work or arriving):
                break
            plan = step(scheduler, dice.randint(1, 64))
            assert bool(plan) == has_work
            assert min(plan.values(), default=1) > 0
            assert sum(plan.values()) <= budget
            assert len(scheduler.running) <= most
            assert all(each.table.cached <= len(each.table.pages) * PAGE_SIZE for each in plan)
            assert not any(each.table.pages for each in scheduler.waiting)
        assert all(each.finish_reason for each in sequences), seed
        assert allocator.used == 0


def test_a_full_queue_refuses_only_those_who_have_their_share_of_it():
    taken = Counter(a=100, b=40, gone=0)
    assert not has_place(taken, "a", 1, 100)
    assert has_place(taken, "b", 10, 100)
    assert not has_place(taken, "b", 11, 100)
    assert has_place(taken, "c", 128, 100)
    assert not has_place(Counter({"": 100}), "", 1, 100)


@pytest.mark.parametrize(("tenant", "long"), [("a", False), ("a", True), ("", True)])
async def test_a_tenant_has_one_thread_even_if_it_cancels_its_requests(tenant, long):
    threads, gate, started = TenantThreads(), threading.Event(), []

    def work():
        started.append(True)
        gate.wait()

    try:
        for _ in range(10):
            task = asyncio.create_task(threads.run(tenant, work, long=long))
            assert await threads.run(tenant if long else "b", lambda: 4) == 4
            task.cancel()
        await eventually(lambda: started)
        assert len(started) == 1
    finally:
        gate.set()
    assert await threads.run(tenant, lambda: 0, long=long) == 0
