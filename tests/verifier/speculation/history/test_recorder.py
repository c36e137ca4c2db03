import queue
import threading

from paceline_verifier.speculation.history.recorder import Recorder
from paceline_verifier.speculation.history.store import Exchange


class HeldStore:
    """Adds nothing until it is released, and fails on the answer 0."""

    def __init__(self):
        self.reached, self.released, self.added = threading.Event(), threading.Event(), queue.Queue()

    def add(self, exchange):
        self.reached.set()
        assert self.released.wait(30)
        if exchange.answer == [0]:
            raise MemoryError
        self.added.put(exchange.answer[0])


def added_after_a_stall(exchanges, count):
    store = HeldStore()
    recorder = Recorder(store)
    recorder.record(Exchange("first", b"", (), [-1]))
    assert store.reached.wait(30)
    for tenant, prompt_length, answer in exchanges:
        recorder.record(Exchange(tenant, b"", range(prompt_length), [answer]))
    store.released.set()
    return [store.added.get(timeout=30) for _ in range(1 + count)][1:]


def test_tenants_take_turns():
    assert added_after_a_stall([("a", 9, 1), ("a", 9, 2), ("a", 9, 3), ("b", 9, 4)], 4) == [1, 4, 2, 3]


def test_a_backlog_is_bounded_at_the_expense_of_the_tenant_that_made_it():
    flood = [("a", 400_000, number) for number in range(2, 50)]
    assert added_after_a_stall([("b", 9, 1), *flood], 4) == [1, 47, 48, 49]


def test_a_failure_loses_only_its_own_request(caplog):
    assert added_after_a_stall([("a", 9, 0), ("a", 9, 1)], 1) == [1]
    assert "could not be added to the draft history" in caplog.text
