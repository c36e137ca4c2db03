import random

import pytest

from paceline_gateway.fleet import polling


def test_a_small_fleet_is_polled_at_the_interval_and_a_large_one_at_a_bounded_rate(monkeypatch):
    monkeypatch.setattr(polling, "random", random.Random(0))
    assert polling.poll_pause(0.5, 1) == polling.poll_pause(0.5, 100) == 0.5
    for verifiers in (200, 1000, 5000):
        pauses = {polling.poll_pause(0.5, verifiers) for _ in range(1000)}
        assert len(pauses) == 1000
        assert verifiers / (sum(pauses) / len(pauses)) == pytest.approx(200, rel=0.05)
