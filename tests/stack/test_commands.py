"""Starting and stopping real processes, with tiny models."""

import shutil
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.heads.cases import build
from tests.stack.models import swapped
from tests.stack.processes import paceline, started

pytestmark = pytest.mark.slow


def without_weights(model, folder):
    return str(shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors")))


def test_ctrl_c_leaves_no_process(tiny, tmp_path):
    with started(tmp_path, "up", tiny(), "--draft", tiny(noise=0.01)) as up:
        up.wait_until(lambda: "Paceline is ready" in up.output)
        assert len(up.survivors()) >= 3
        assert up.interrupt() == 0
        assert up.survivors() == []
        assert "Traceback" not in up.output


def test_up_serves_a_head_without_a_proposer(tmp_path):
    case = build("eagle3-specforge", tmp_path)
    with started(tmp_path, "up", str(case.target), "--draft", str(case.head)) as up:
        up.wait_until(lambda: "Ctrl-C stops everything" in up.output)
        assert f"Drafts:      {case.head} (head)\n" in up.output
        assert "proposer:" not in up.output


def test_up_and_check_refuse_a_different_tokenizer_without_any_weights(tiny, tmp_path):
    target = without_weights(tiny(), tmp_path / "target")
    padded = without_weights(tiny(vocab_size=320), tmp_path / "padded")
    unfit = without_weights(tiny(tokenizer=swapped()), tmp_path / "unfit")
    assert paceline("check", target, padded).returncode == 0
    check = paceline("check", target, unfit)
    assert check.returncode == 1
    assert "2 ids differ (id 5 " in check.stderr
    with started(tmp_path, "up", target, "--draft", unfit) as up:
        assert up.exit_status() == 1
        assert "2 ids differ (id 5 " in up.output
        assert "nothing was started" in up.output


def test_up_shows_the_error_of_a_child_that_cannot_start_and_stops_the_rest(tiny, tmp_path):
    with started(tmp_path, "up", tiny(), "--draft", without_weights(tiny(), tmp_path / "draft")) as up:
        assert up.exit_status() == 1
        assert "has no model.safetensors" in up.output
        assert "the proposer exited" in up.output
        assert "Traceback" not in up.output
        assert up.survivors() == []


def test_separate_services_serve_on_and_show_a_refused_proposer(tiny, tmp_path):
    with ExitStack() as stack:
        proposer = stack.enter_context(started(tmp_path, "proposer", tiny(tokenizer=swapped())))
        verifier = stack.enter_context(started(tmp_path, "verifier", tiny(), "--proposer", proposer.address))
        gateway = stack.enter_context(started(tmp_path, "gateway", "--verifier", verifier.address))
        verifier.wait_until(lambda: "FAILED_PRECONDITION" in verifier.output, proposer)
        gateway.wait_until(lambda: "is ready with" in gateway.output, verifier)

        status = paceline("status", "--address", gateway.address).stdout
        assert f"{proposer.address}: refused" in status
        assert "2 ids differ (id 5 " in status
        assert (
            "[3 tokens"
            in paceline(
                "generate", "x", "--address", gateway.address, "--max-tokens=3", "--temperature=0"
            ).stderr
        )
        for service in (gateway, verifier, proposer):
            assert paceline("health", "--address", service.address).returncode == 0
            assert service.interrupt() == 0


def test_a_verifier_that_is_interrupted_while_it_loads_leaves_no_grammar_worker(tiny, tmp_path):
    def has_worker():
        with suppress(psutil.Error):
            return any("paceline_engine.grammar.worker" in each.cmdline() for each in verifier.descendants)

    with started(tmp_path, "verifier", tiny()) as verifier:
        verifier.wait_until(has_worker)
        assert verifier.interrupt() == 0
        assert verifier.survivors() == []
