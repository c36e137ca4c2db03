"""What the services tell an operator: logs, traces, and the metrics behind the estimated speed-up."""

import json
import logging

import httpx2
import pytest

from paceline_engine.cost import StepCost
from paceline_verifier import app
from tests.services.collector import collecting
from tests.services.eventually import eventually
from tests.stack.harness import (
    drafting,
    failure,
    fixed_drafting,
    proposer,
    proposer_states,
    request,
    verifier,
)
from tests.stack.models import endless
from tests.stack.processes import started

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
HEADERS = {"x-request-id": "follow-me", "traceparent": f"00-{TRACE}-{CALLER}-01"}


async def test_each_service_logs_its_part_of_a_request_under_the_callers_ids(tiny, caplog):
    def lines():
        records = [each.fields for each in caplog.records if each.name == "paceline.requests"]
        return {each["operation"]: each for each in records}

    caplog.set_level(logging.INFO, "paceline.requests")
    model = tiny(tokenizer=endless())
    async with drafting(model, model) as stack:
        answer = await stack.stub.Generate(request("private words"), metadata=list(HEADERS.items()))
        await eventually(lambda: lines().keys() == {"Generate", "verify", "draft"})
        for line in lines().values():
            assert (line["request_id"], line["trace_id"], line["code"]) == ("follow-me", TRACE, "OK")
        assert lines()["verify"]["completion_tokens"] == 24
        assert lines()["verify"]["accepted_tokens"] == answer.speculation.accepted_tokens > 0
        assert lines()["draft"]["trees"] >= answer.speculation.rounds

        await failure(stack.generate("private words" * 100))
        assert lines()["Generate"]["code"] == lines()["verify"]["code"] == "INVALID_ARGUMENT"
        assert lines()["Generate"]["request_id"] == lines()["verify"]["request_id"] != "follow-me"
    assert "private" not in caplog.text


async def test_saved_and_spent_time_follow_the_cost_of_a_step(tiny, monkeypatch):
    cost = StepCost(floor=1.0, per_row=0.25)
    monkeypatch.setattr(cost, "observe", lambda *step: None)
    monkeypatch.setattr(app, "measure_cost", lambda runner: cost)
    model = tiny(tokenizer=endless())
    async with fixed_drafting(model, model, speculative_width=1) as stack:
        await stack.plain("one")
        assert stack.metric("spec_decode_saved_seconds_total") == 0
        assert stack.metric("spec_decode_spent_seconds_total") == 0
        # After the first token, four rounds in which a chain of four is accepted.
        await stack.generate("one", max_tokens=21)
        rows = stack.metric("spec_decode_spent_seconds_total") - stack.metric("spec_decode_wait_seconds_sum")
        assert rows == pytest.approx(4 * (cost.seconds(5) - cost.seconds(1)))
        assert stack.metric("spec_decode_saved_seconds_total") == pytest.approx(16 * cost.seconds(1))
        assert stack.metric("spec_decode_proposers_known") == 1


async def test_a_verifier_keeps_to_a_subset_of_each_name(tiny, monkeypatch):
    async def resolve(host):
        return [f"127.0.0.{number}" for number in range(2, 12)] if host == "pool" else [host]

    monkeypatch.setattr(app, "resolve_host", resolve)
    async with proposer(tiny()) as own:
        pool = f"pool:{own.grpc_port}"  # the port is ours, and nothing answers on those addresses
        async with verifier(tiny(), pool, own, wait_for=None, max_proposers=3) as running:
            await eventually(lambda: proposer_states(running))
            addresses = [each.address for each in running.service.api.loaded.proposers.statuses()]
    assert len(addresses) == 4
    assert own.address in addresses


@pytest.mark.slow
def test_up_writes_json_and_sends_one_trace_through_all_three_services(tiny, tmp_path):
    flags = ["--draft", tiny(), "--speculation-budget=fixed", "--log-format=json", "--served-model-name=tiny"]
    with (
        collecting() as collector,
        started(tmp_path, "up", tiny(), *flags, f"--otlp-traces-endpoint={collector.url}") as up,
    ):
        up.wait_until(lambda: "Paceline is ready" in up.output)
        body, url = {"model": "tiny", "prompt": "one", "ignore_eos": True}, up.url.rstrip('"}')
        httpx2.post(f"{url}/v1/completions", json=body, headers=HEADERS, trust_env=False).raise_for_status()
        assert up.interrupt() == 0  # which sends the spans that are still held
    spans = {span.service.removeprefix("paceline-"): span for span in collector.spans}
    assert {span.trace for span in collector.spans} == {TRACE}
    assert [spans[name].parent for name in ("gateway", "verifier", "proposer")] == [
        CALLER,
        spans["gateway"].id,
        spans["verifier"].id,
    ]
    assert spans["verifier"].attributes["paceline.completion_tokens"] == 16
    records = [json.loads(line) for line in up.output.splitlines() if line.startswith("{")]
    assert {each["service"] for each in records if each.get("request_id") == "follow-me"} == spans.keys()
