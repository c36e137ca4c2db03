import re

import pytest

from paceline.v1 import generation_pb2 as pb
from paceline_cli.bench import advice, report
from paceline_cli.bench.comparison import Batch, compare_batches
from paceline_cli.main import main
from tests.cli.test_bench import timing


def measured(speedup=1.0, tokens=101, rounds=40, accepted=60):
    on = timing(range(tokens), 1, 1 + 10 / speedup, rounds, 4 * rounds, accepted)
    modes = (True, on), (False, timing(range(tokens), 1, 11))
    return compare_batches([Batch(start=0, speculation=on, timings=[t], seconds=1) for on, t in modes], [])


def verifier(*, address="v:1", state=pb.PROPOSER_STATE_READY, cheap_rows=8, **draft):
    """All is well with it, but for the arguments."""
    good = {
        "name": "small",
        "rounds": 40,
        "accepted_tokens": 60,
        "step_seconds": 0.005,
        "delay_seconds": 0.001,
    }
    lookup = {"name": "lookup", "rounds": 40, "accepted_tokens": 1}
    return pb.VerifierStatus(
        address=address,
        proposers=[{"address": "p:1", "state": state, "drafts": [(good | draft)["name"]]}] if state else [],
        speculation={"sources": [lookup, good | draft], "step_seconds": 0.1, "cheap_rows": cheap_rows},
    )


def with_head(**head):
    status = verifier(state=None, **head)
    status.speculation.available_sources.extend(["lookup", status.speculation.sources[1].name])
    return status


def advise(result, *after, before=(), concurrency=1, temperature=0.0):
    return advice.advise(result, before, after, prompts=1, concurrency=concurrency, temperature=temperature)


def causes(*arguments, **options):
    return [each.cause for each in advise(*arguments, **options)]


FAULTS = [
    ("no_draft", measured(), verifier(state=None), {}),
    ("proposer_refused", measured(), verifier(state=pb.PROPOSER_STATE_REFUSED), {}),
    ("proposer_unreachable", measured(), verifier(state=pb.PROPOSER_STATE_UNREACHABLE), {}),
    ("costly_draft", measured(), verifier(step_seconds=0.05), {}),
    ("slow_proposer", measured(), verifier(delay_seconds=0.08), {}),
    ("late_drafts", measured(), verifier(missed_deadlines=9), {}),
    ("low_acceptance", measured(), verifier(accepted_tokens=8), {}),
    ("costly_head", measured(), with_head(name="mtp", step_seconds=0.05), {}),
    ("costly_head", measured(), with_head(delay_seconds=0.08), {}),
    ("low_head_acceptance", measured(), with_head(accepted_tokens=8), {}),
    ("unknown", measured(), with_head(), {}),
    ("costly_rows", measured(), verifier(cheap_rows=2), {}),
    ("concurrency", measured(), verifier(), {"concurrency": 4}),
    ("temperature", measured(accepted=30), verifier(), {"temperature": 0.9}),
    ("short_answers", measured(tokens=5), verifier(), {}),
    ("short_answers", measured(tokens=1), verifier(), {}),
    ("no_drafts_verified", measured(rounds=0, accepted=0), verifier(rounds=0), {}),
    ("unknown", measured(), verifier(), {"temperature": 0.9, "concurrency": 2}),
]


@pytest.mark.parametrize(("cause", "result", "status", "options"), FAULTS, ids=[each[0] for each in FAULTS])
def test_each_fault_alone_gets_its_own_advice_with_flags_that_exist(cause, result, status, options):
    (given,) = advise(result, status, **options)
    assert given.cause == cause
    options = [each for command in main.commands.values() for each in command.params]
    flags = {flag for each in options for flag in (*each.opts, *each.secondary_opts)}
    assert set(re.findall(r"--[a-z-]+", given.text)) <= flags


def test_a_verifier_that_has_a_history_is_told_that_the_run_did_not_measure_it():
    status = verifier(state=None)
    assert "try --draft-history" in advise(measured(), status)[0].text
    status.speculation.available_sources.append("history")
    (given,) = advise(measured(), status)
    assert "says nothing of --draft-history" in given.text
    assert "try --draft-history" not in given.text


def test_there_is_no_advice_if_speculation_pays():
    assert causes(measured(1.5), verifier(state=None, cheap_rows=1), concurrency=9, temperature=1) == []


def test_a_draft_is_judged_by_this_run_unless_it_had_no_part_in_it():
    good, poor = verifier(rounds=1000, accepted_tokens=2000), verifier(rounds=1000, accepted_tokens=50)
    assert causes(measured(), verifier(rounds=1040, accepted_tokens=2004), before=[good]) == [
        "low_acceptance"
    ]
    assert causes(measured(), verifier(rounds=1040, accepted_tokens=130), before=[poor]) == ["unknown"]
    assert causes(measured(), poor, before=[poor]) == ["low_acceptance"]


def test_a_draft_that_has_gone_is_not_blamed_for_its_old_figures():
    gone = verifier(state=pb.PROPOSER_STATE_UNREACHABLE, step_seconds=1, delay_seconds=1)
    assert causes(measured(), gone) == ["proposer_unreachable"]


def test_replicas_share_the_requests_and_a_fault_of_both_is_named_once():
    replicas = [verifier(address=address, step_seconds=0.05) for address in ("v:1", "v:2")]
    assert causes(measured(), *replicas, concurrency=4) == ["costly_draft"]


def test_a_verifier_without_the_figures_or_one_that_has_gone_still_gets_advice():
    assert causes(measured(), pb.VerifierStatus()) == ["no_draft"]
    assert causes(measured()) == ["unknown"]


def test_a_drafts_name_cannot_control_the_terminal(capsys):
    report.show_advice(measured(), advise(measured(), verifier(name="\x1b[2J", step_seconds=1)))
    shown = capsys.readouterr().out
    assert "(1.00x). What to change:\n- The draft \\x1b[2J costs too much" in shown
