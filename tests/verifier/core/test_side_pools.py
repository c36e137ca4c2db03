"""The scheduler, when what runs out is sliding pages or recurrent states."""

from types import SimpleNamespace

import pytest

from paceline_engine.cache.allocator import CacheAllocator
from paceline_engine.cache.pool import SidePools
from paceline_verifier.core.scheduler import Scheduler
from tests.verifier.sequences import sequence_of


def add(scheduler, allocator, prompt, leader=None, **options):
    sequence = sequence_of(prompt, **options)
    sequence.table, sequence.leader = allocator.table("", len(prompt)), leader
    scheduler.add(sequence)
    return sequence


def step(scheduler, rows):
    scheduler.remove_finished()
    for sequence, count in scheduler.plan(rows).items():
        table, trunk = sequence.table, sequence.table.cached + count
        table.plan_step(table.cached, trunk, 0)
        table.fill(sequence.tokens, trunk)
        if not sequence.uncached:
            sequence.commit(1)
            table.commit(sequence.tokens)


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("sliding_pages", [34, 45, 55, 63])
def test_tenants_long_prompts_do_not_keep_taking_each_others_sliding_pages(sliding_pages, caching):
    pool = SimpleNamespace(pages=400, side=SidePools(0, sliding_pages, window=512, ahead=512))
    scheduler, allocator = Scheduler(64, 512), CacheAllocator(pool, share_prefixes=caching)
    sequences = [
        add(scheduler, allocator, [index] * 2700, max_tokens=2, tenant=str(index)) for index in range(3)
    ]
    for _ in range(25):
        step(scheduler, 512)
    assert [each.finish_reason for each in sequences] == ["length"] * 3
    assert allocator.usage == 0


def test_a_choice_does_not_wait_for_a_first_choice_that_a_failed_step_has_put_back_in_the_queue():
    scheduler = Scheduler(8, 16)
    allocator = CacheAllocator(SimpleNamespace(pages=8, side=SidePools(states=9)))
    leader = add(scheduler, allocator, [8] * 96, max_tokens=2)
    follower = add(scheduler, allocator, [8] * 96, leader, max_tokens=2)
    step(scheduler, 16)
    scheduler.preempt(leader)
    ahead = add(scheduler, allocator, [7] * 190, max_tokens=2)  # it does not fit beside the follower
    scheduler.waiting.rotate()
    for _ in range(40):
        step(scheduler, 16)
    assert [each.finish_reason for each in (ahead, leader, follower)] == ["length"] * 3
