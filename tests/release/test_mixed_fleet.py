"""Released services beside today's. Each talks only to peers of the other version."""

import asyncio
import re
from contextlib import ExitStack
from types import SimpleNamespace

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.release.checkout import python_of
from tests.release.golden import outputs, save_model
from tests.stack.harness import request
from tests.stack.processes import COMMAND, client_of, started

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

VERSIONS = {"released": "today", "today": "released"}  # each with the other
DRAFTING = ("--speculation-budget=fixed", "--num-speculative-tokens=4", "--no-prompt-lookup")


def get(url):
    return httpx2.get(url, trust_env=False).raise_for_status()


@pytest.fixture(scope="module")
def fleet(built_release, tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=2048)
    commands = {"released": (*python_of(built_release), "-m", "paceline_cli"), "today": COMMAND}
    with ExitStack() as stack:

        def start(version, *arguments):
            logs = tmp_path_factory.mktemp(version)
            return stack.enter_context(started(logs, *arguments, command=commands[version]))

        def verifier(version):
            peer = proposers[VERSIONS[version]].address
            return start(version, "verifier", model, "--threads=1", f"--proposer={peer}", *DRAFTING)

        def gateway(version, *peers):
            process = start(version, "gateway", *(f"--verifier={each.address}" for each in peers))
            awaited = [f"{each.address} is ready with" for each in peers]
            process.wait_until(lambda: all(line in process.output for line in awaited), *peers)
            return process

        proposers = {each: start(each, "proposer", model, "--threads=1") for each in VERSIONS}
        verifiers = {each: verifier(each) for each in VERSIONS}
        for process in verifiers.values():
            process.wait_until(lambda process=process: "drafts with" in process.output, *proposers.values())
        gateways = {each: gateway(each, verifiers[other]) for each, other in VERSIONS.items()}
        yield SimpleNamespace(
            proposers=proposers, verifiers=verifiers, gateways=gateways, verifier=verifier, gateway=gateway
        )


async def test_both_ways_round_give_the_same_answers_and_accept_drafts(fleet):
    async with client_of(fleet.gateways["released"]) as one, client_of(fleet.gateways["today"]) as other:
        assert await outputs(one) == await outputs(other)
        scored = request([5] * 20, echo=True, prompt_logprobs=2, logprobs=2, n=3, temperature=1, seed=0)
        assert (await one.stub.Generate(scored)).choices == (await other.stub.Generate(scored)).choices
    for verifier in fleet.verifiers.values():
        assert verifier.metric("spec_decode_num_accepted_tokens_total") > 20


@pytest.mark.parametrize("gateway_version", VERSIONS)
@pytest.mark.parametrize("prompt", [[5] * 2048, "x" * 100_000], ids=["tokens", "characters"])
def test_a_prompt_past_the_context_keeps_its_error_code(fleet, gateway_version, prompt):
    url = f"{fleet.gateways[gateway_version].url}/v1/completions"
    refusal = httpx2.post(url, json={"prompt": prompt}, trust_env=False)
    assert refusal.json()["error"]["code"] == "context_length_exceeded"


def test_every_route_and_field_is_still_described(fleet):
    def described(gateway):
        api = get(f"{gateway.url}/openapi.json").json()
        schemas = api["components"]["schemas"]
        routes = {(path, method) for path, methods in api["paths"].items() for method in methods}
        return routes | {(name, field) for name in schemas for field in schemas[name].get("properties", ())}

    released = described(fleet.gateways["released"])
    assert {("/v1/completions", "post"), ("ChatBody", "messages")} <= released
    assert released - described(fleet.gateways["today"]) == set()
    for page in ("/", "/docs"):
        assert "<html" in get(fleet.gateways["today"].url + page).text


@pytest.mark.parametrize("service", ["gateways", "verifiers", "proposers"])
async def test_every_metric_keeps_its_type_and_labels(fleet, service):
    def described(process):
        page = get(re.findall(r"metrics on (\S+)", process.output)[0]).text
        families = list(text_string_to_metric_families(page))
        labels = {
            (each.name, label) for each in families for sample in each.samples for label in sample.labels
        }
        return labels | {(each.name, each.type) for each in families}

    for gateway in fleet.gateways.values():
        get(f"{gateway.url}/health")
        async with client_of(gateway) as client:
            assert [part async for part in client.stream("one")]
    processes = getattr(fleet, service)
    released = described(processes["released"])
    assert any(name.startswith("paceline_") for name, _ in released)
    assert released - described(processes["today"]) == set()


@pytest.mark.parametrize("gateway_version", VERSIONS)
@pytest.mark.parametrize("first", VERSIONS)
async def test_an_answer_moves_to_a_verifier_of_the_other_version(fleet, gateway_version, first):
    options = {"temperature": 1, "seed": 4, "max_tokens": 2000, "ignore_eos": True, "speculation": False}
    options |= {"structured_output": {"regex": "[a-z]{3000}"}}
    doomed, heir = fleet.verifier(first), fleet.verifiers[VERSIONS[first]]
    gateway = await asyncio.to_thread(fleet.gateway, gateway_version, doomed, heir)
    async with client_of(gateway) as client:
        expected = await client.generate("one", **options)
        for _ in range(10):  # until it is the doomed one's turn
            tokens, begun = [], doomed.metric("prompt_tokens_total")
            async for part in client.stream("one", **options):
                if not tokens and doomed.metric("prompt_tokens_total") > begun:
                    doomed.popen.kill()
                    begun = None
                tokens += part.choices[0].token_ids
            assert tokens == expected.tokens
            if begun is None:
                break
    assert gateway.metric("gateway_resumes_total") == 1
