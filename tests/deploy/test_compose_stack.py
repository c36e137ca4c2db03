"""The compose file's services as processes, under load, with a real Prometheus and a real DNS server."""

import json
import math
import re
import statistics
import threading
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import yaml

from tests.deploy.compose import container_of, read_services
from tests.deploy.containers import private_network
from tests.deploy.programs import ROOT

pytestmark = pytest.mark.deploy

REPLICAS = {"gateway": 1, "verifier": 2, "proposer": 3, "prometheus": 1}
CLIENTS = 6
KEY = "secret"


@pytest.fixture(scope="module")
def stack(tiny, tmp_path_factory):
    """All replicas run, and at first DNS has one of each service. The tests share it, in their order."""
    from tests.stack.models import endless

    folder = tmp_path_factory.mktemp("compose")
    # With tiny models speculation never pays, so the verifier must insist on it.
    insist = "PACELINE_SPECULATION_BUDGET=fixed\nPACELINE_NUM_SPECULATIVE_TOKENS=4\n"
    (folder / "verifier.env").write_text(f"PACELINE_THREADS=1\nPACELINE_SERVED_MODEL_NAME=tiny\n{insist}")
    (folder / "proposer.env").write_text("PACELINE_THREADS=1\n")
    models = {"MODEL": tiny(tokenizer=endless()), "DRAFT": tiny(tokenizer=endless(), noise=0.01)}
    services = read_services(folder, PACELINE_API_KEY=KEY, **models)
    with private_network(folder) as network:
        running = {
            name: [network.start(name, container_of(services[name])) for _ in range(count)]
            for name, count in REPLICAS.items()
        }
        for name, instances in running.items():
            network.publish(name, instances[:1])
        for name in ("proposer", "verifier", "gateway", "prometheus"):
            kind, *check = services[name]["healthcheck"]["test"]
            assert kind == "CMD"
            for each in running[name]:
                network.wait_for(lambda each=each: re.search("loaded |is ready", each.log.read_text()))
                network.wait_for(lambda each=each, check=check: each.execute(*check).returncode == 0)
        yield SimpleNamespace(
            network=network,
            gateway=running["gateway"][0],
            verifiers=running["verifier"],
            proposers=running["proposer"],
            prometheus=running["prometheus"][0],
        )


def complete(stack, number=0, **headers):
    """A stream's text."""
    body = {"model": "tiny", "prompt": f"one two {number}", "max_tokens": 200, "seed": number, "stream": True}
    text = stack.gateway.fetch(8000, "/v1/completions", body, {"authorization": f"Bearer {KEY}"} | headers)
    *events, last = re.findall(r"^data: ([^\n]*)", text, re.MULTILINE)
    assert last == "[DONE]"
    return "".join(json.loads(event)["choices"][0]["text"] for event in events)


@contextmanager
def load(stack):
    """Clients repeat a seeded request each. Leaving the block fails if any answer failed or differed."""
    done = threading.Event()

    def repeat(number):
        answers = [complete(stack, number)]
        while not done.is_set():
            answers.append(complete(stack, number))
        assert len(answers) > 1
        assert len(set(answers)) == 1

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(repeat, number) for number in range(CLIENTS)]
        try:
            yield
        finally:
            done.set()
            for client in clients:
                client.result()


def query(stack, expression):
    reply = stack.prometheus.fetch(9090, f"/api/v1/query?{urllib.parse.urlencode({'query': expression})}")
    return [float(sample["value"][1]) for sample in json.loads(reply)["data"]["result"]]


def dashboard_queries():
    dashboard = json.loads((ROOT / "monitoring/grafana/dashboards/paceline.json").read_text())
    values = {f"${each['name']}": each.get("allValue") for each in dashboard["templating"]["list"]}
    values["$__rate_interval"] = "20s"  # four scrapes, as Grafana would choose
    return {
        f"{panel['title']}: {target['legendFormat']}": re.sub(
            r"\$\w+", lambda m: values[m[0]], target["expr"]
        )
        for panel in dashboard["panels"]
        for target in panel.get("targets", [])
    }


def alert_queries():
    """An alert has data only while it fires, so its comparisons give 0 or 1 here, and filter nothing."""
    groups = yaml.safe_load((ROOT / "monitoring/alerts.yml").read_text())["groups"]
    return {
        rule["alert"]: re.sub(r" (==|<|>) ", r" \1 bool ", rule["expr"])
        for group in groups
        for rule in group["rules"]
    }


def autoscaler_queries():
    """Filled in as the adapter would, except that a replica is an `instance` here and not a `pod`."""
    rules = yaml.safe_load((ROOT / "monitoring/prometheus-adapter.yml").read_text())["rules"]["custom"]
    return {
        rule["name"]["as"]: rule["metricsQuery"]
        .replace("<<.Series>>", rule["seriesQuery"].partition("{")[0])
        .replace("<<.LabelMatchers>>", 'instance=~".+"')
        .replace("<<.GroupBy>>", "instance")
        for rule in rules
    }


def test_the_services_have_started_on_a_read_only_root(stack):
    assert [stack.gateway.execute("test", flag, "/").returncode for flag in ("-r", "-w")] == [0, 1]


def test_one_request_id_runs_through_the_json_logs_of_all_three_services(stack):
    stack.network.wait_for(lambda: "drafts with" in stack.verifiers[0].log.read_text())
    assert complete(stack, **{"x-request-id": "follow-me"})
    for service in (stack.gateway, stack.verifiers[0], stack.proposers[0]):
        stack.network.wait_for(lambda service=service: "follow-me" in service.log.read_text())
        assert "follow-me" in [record.get("request_id") for record in service.records()]


def test_every_dashboard_alert_and_autoscaler_query_has_data_under_load(stack):
    queries = dashboard_queries() | alert_queries() | autoscaler_queries()
    # A misspelt name could hide behind an `or`.
    queries |= {name: name for name in re.findall(r"paceline_\w+", " ".join(queries.values()))}

    def without_data():
        results = {name: query(stack, expression) for name, expression in queries.items()}
        return [name for name, values in results.items() if not values or not all(map(math.isfinite, values))]

    with load(stack):
        stack.network.wait_for(lambda: not without_data(), without_data)
        (tokens_a_round,) = query(stack, queries["Tokens a round: "])
        assert 1 < tokens_a_round <= 5
        assert query(stack, queries["Failed or refused: "]) == [0]
    groups = json.loads(stack.prometheus.fetch(9090, "/api/v1/rules"))["data"]["groups"]
    assert {rule["name"] for group in groups for rule in group["rules"]} == alert_queries().keys()


def test_replicas_come_and_go_with_their_addresses_and_no_request_fails(stack):
    def each_replica(name):
        return query(stack, autoscaler_queries()[name].replace("[1m]", "[10s]"))

    def busy(name, replicas):
        """The mean that the autoscaler would see, once that many replicas all have work."""
        values = each_replica(name)
        return len(values) == replicas and all(values) and statistics.mean(values)

    def targets():
        return [query(stack, f'sum(up{{job="paceline-{name}"}})') for name in ("verifier", "proposer")]

    requests, sessions = "paceline_verifier_requests", "paceline_proposer_sessions"
    with load(stack):
        # Most of the clients are at work at any moment, on the one replica and then spread over all.
        stack.network.wait_for(lambda: busy(requests, 1) > 4 and busy(sessions, 1) > 4)
        stack.network.publish("verifier", stack.verifiers)
        stack.network.publish("proposer", stack.proposers)
        stack.network.wait_for(lambda: targets() == [[2], [3]], targets)
        stack.network.wait_for(lambda: 0 < busy(requests, 2) < 4 and 0 < busy(sessions, 3) < 3)

        # The two go on running, so only DNS can tell the others to leave them alone.
        (old_verifier, *verifiers), (old_proposer, *proposers) = stack.verifiers, stack.proposers
        stack.network.publish("verifier", verifiers)
        stack.network.publish("proposer", proposers)
        stack.network.wait_for(
            lambda: "\npaceline_proposer_verifiers 0.0" in old_proposer.fetch(9103, "/metrics")
        )
        stack.network.wait_for(
            lambda: 'verifiers{state="ready"} 1.0' in stack.gateway.fetch(9101, "/metrics")
        )
        assert (old_verifier.stop(), old_proposer.stop()) == (0, 0)
        stack.network.wait_for(lambda: targets() == [[1], [2]], targets)
    assert {each["code"] for each in stack.gateway.records() if "code" in each} == {"OK"}
