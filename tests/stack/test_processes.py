"""The tests' own way to wait for processes."""

import sys

import pytest

from tests.stack.processes import running


def test_a_wait_fails_with_the_log_of_a_needed_process_that_has_ended(tmp_path):
    with (
        running(tmp_path / "waiting.log", sys.executable, "-c", "import time; time.sleep(600)") as waiting,
        running(tmp_path / "needed.log", sys.executable, "-c", "raise SystemExit('no port')") as needed,
        pytest.raises(AssertionError, match=r"(?s)still runs.*ended with status 1\s+no port"),
    ):
        waiting.wait_until(lambda: False, needed)
