import random

from paceline_engine.cache.pages import PAGE_SIZE, PageAllocator
from paceline_verifier.core.scheduler import Scheduler
from tests.verifier.sequences import sequence_of


def queue(scheduler, allocator, *lengths):
    sequences = [sequence_of([index] * length, allocator) for index, length in enumerate(lengths)]
    for sequence in sequences:
        scheduler.add(sequence)
    return sequences


def step(scheduler, prefill_tokens=1000):
    scheduler.remove_finished()
    plan = scheduler.plan(prefill_tokens)
    for sequence, count in plan.items():
        sequence.table.fill(sequence.tokens, sequence.table.cached + count)
        if not sequence.uncached:
            sequence.commit(7)
    return plan


def test_a_long_prompt_is_read_in_chunks_beside_decoding():
    scheduler = Scheduler(8, 16)
    short, long = queue(scheduler, PageAllocator(9), 4, 40)
    assert step(scheduler) == {short: 4, long: 12}
    assert step(scheduler) == {short: 1, long: 15}
    assert step(scheduler, prefill_tokens=5) == {short: 1, long: 5}
    assert step(scheduler) == {short: 1, long: 8}


def test_a_short_prompt_gets_past_a_long_one_which_keeps_half_of_the_rows():
    scheduler = Scheduler(64, 512)
    long, *short = queue(scheduler, PageAllocator(99), 400, *[10] * 20)
    assert step(scheduler, 40) == {long: 20, short[0]: 10, short[1]: 10}
    assert step(scheduler, 40)[long] == 20


def test_moved_requests_go_first_in_turn_with_new_ones():
    scheduler = Scheduler(1, 512)
    new = queue(scheduler, PageAllocator(9), 1, 1, 1)
    moved = [sequence_of([1], moved=True) for _ in range(2)]
    for sequence in moved:
        scheduler.add(sequence)
    assert list(scheduler.waiting) == [moved[0], new[0], moved[1], new[1], new[2]]


def test_a_request_that_does_not_fit_is_not_overtaken():
    scheduler = Scheduler(8, 512)
    first, large, small = queue(scheduler, PageAllocator(3), 40, 40, 1)
    assert list(step(scheduler)) == [first]
    first.finish_reason = "abort"
    assert step(scheduler) == {large: 40, small: 1}


def test_when_pages_run_out_the_youngest_waits_at_the_head_of_the_queue():
    scheduler = Scheduler(2, 512)
    oldest, youngest, later = queue(scheduler, PageAllocator(2), PAGE_SIZE, 5, 5)
    step(scheduler)
    assert step(scheduler) == {oldest: 1}
    assert (list(scheduler.waiting), scheduler.preemptions, youngest.table.pages) == (
        [youngest, later],
        1,
        [],
    )


def test_under_any_load_the_limits_hold_all_requests_end_and_all_pages_come_back():
    preemptions = 0
    for seed in range(100):
        dice = random.Random(seed)
        allocator, most, budget = (
            PageAllocator(dice.randint(4, 9)),
            dice.randint(1, 8),
            dice.choice([3, 20, 200]),
        )
        scheduler = Scheduler(most, budget)
        sequences = [
            sequence_of([dice.randrange(2)] * dice.randint(1, 80), allocator, dice.randint(1, 48))
            for _ in range(10)
        ]
        arriving = list(sequences)
        while not all(each.finish_reason for each in sequences):
            if arriving and dice.random() < 0.5:
                scheduler.add(arriving.pop())
            if scheduler.running and dice.random() < 0.01:
                dice.choice(scheduler.running).finish_reason = "abort"
            scheduler.remove_finished()
            oldest, has_work = scheduler.running[:1], bool(scheduler.running or scheduler.waiting)
            plan = step(scheduler, dice.randint(1, 64))
            assert bool(plan) == has_work
            assert all(count > 0 for count in plan.values())
            assert sum(plan.values()) <= budget
            assert len(scheduler.running) <= most
            assert scheduler.running[: len(oldest)] == oldest
            assert all(each.table.cached <= len(each.table.pages) * PAGE_SIZE for each in plan)
            assert not any(each.table.pages for each in scheduler.waiting)
        scheduler.remove_finished()
        assert (allocator.used, allocator.free) == (0, allocator.total)
        preemptions += scheduler.preemptions
    assert preemptions


def test_a_waiting_prompt_counts_as_backlog_only_if_there_is_room_for_it():
    allocator, scheduler = PageAllocator(3), Scheduler(4, 100)
    queue(scheduler, allocator, 40, 50)
    assert scheduler.prefill_backlog() == 40
    step(scheduler, 30)
    assert scheduler.prefill_backlog() == 10
    step(scheduler)
    assert (len(scheduler.waiting), scheduler.prefill_backlog()) == (1, 0)
