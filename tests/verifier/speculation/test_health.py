from paceline_verifier.speculation.remote.health import LinkHealth, Standing


def set_aside():
    health = LinkHealth(0)
    health.missed(0, 1)
    health.missed(1, 2)
    return health


def test_two_misses_in_a_row_set_a_proposer_aside_and_an_answer_between_them_does_not():
    assert not set_aside().takes_sessions(3)
    health = LinkHealth(0)
    health.missed(0, 1)
    health.answered(0.01, 2, on_time=True)
    health.missed(2, 3)
    assert (health.standing, health.takes_sessions(3)) == (Standing.WARNED, True)


def test_requests_that_waited_together_are_one_miss_and_bad_replies_each_count():
    health = LinkHealth(0)
    for _ in range(8):
        health.missed(0, 1)
    assert health.responsive
    health.faulted()
    assert not health.responsive


def test_a_late_answer_does_not_bring_a_proposer_back():
    health = set_aside()
    health.answered(5.0, 6, on_time=False)
    assert not health.responsive


def test_after_a_good_probe_one_miss_sets_it_aside_again_for_longer():
    health, pauses = set_aside(), []
    for now in range(10, 80, 10):
        assert health.needs_probe
        health.probed(0.01, now)
        assert (health.standing, health.overhead) == (Standing.WARNED, 0.01)
        pauses.append(health.probe_pause)
        health.missed(now, now + 1)
    assert pauses == [0.5, 1, 2, 4, 8, 8, 8]
    health.answered(0.01, 90, on_time=True)
    assert health.probe_pause == 0.25


def test_a_failed_probe_leaves_it_aside():
    health = set_aside()
    health.probed(None, 3)
    assert not health.responsive


def test_an_old_delay_is_measured_again_only_while_drafts_are_wanted():
    health = LinkHealth(0)
    health.answered(1.0, 1, on_time=True)
    assert not health.needs_probe
    health.wanted(100)
    assert health.needs_probe
    health.probed(0.01, 100)
    assert (health.needs_probe, health.overhead) == (False, 0.01)


def test_one_slow_reply_does_not_change_the_delay():
    health = LinkHealth(0)
    for overhead in (0.01, 0.01, 0.01, 9.0):
        health.answered(overhead, 1, on_time=True)
    assert health.overhead == 0.01


def test_a_proposer_that_declines_gets_no_new_session_for_a_second():
    health = LinkHealth(0)
    health.declined(5)
    assert [health.takes_sessions(now) for now in (5.5, 6)] == [False, True]
