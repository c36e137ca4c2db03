"""The manifests' pods as processes, with the test as their kubelet."""

import json
import sys
import urllib.error

import pytest

from tests.deploy.containers import private_network
from tests.deploy.manifests import render
from tests.deploy.programs import PATIENCE, attempt, run

pytestmark = pytest.mark.deploy

# In a process of its own, because gRPC's threads are outside the private network.
PROBE = """
import sys, grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
stub = HealthStub(grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)]))
reply = stub.Check(HealthCheckRequest(service=sys.argv[2]), timeout=10, wait_for_ready=True)
sys.exit(reply.status != HealthCheckResponse.SERVING)
"""
KEY = "secret"


@pytest.fixture
def secrets(tmp_path):
    keys, mtls = tmp_path / "keys", tmp_path / "mtls"
    keys.mkdir()
    mtls.mkdir()
    (keys / "keys").write_text(f"{KEY} team=test\n")
    new = ["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
    run("openssl", *new, "-subj", "/CN=authority", "-keyout", "../ca.key", "-out", "ca.crt", cwd=mtls)
    new += ["-subj", "/CN=paceline", "-addext", "subjectAltName=DNS:paceline-verifier,DNS:paceline-proposer"]
    new += ["-CA", "ca.crt", "-CAkey", "../ca.key"]
    run("openssl", *new, "-keyout", "tls.key", "-out", "tls.crt", cwd=mtls)
    return {"paceline-api-keys": keys, "paceline-mtls": mtls}


def settings(component, **variables):
    literals = " ".join(f"--from-literal=PACELINE_{name}={value}" for name, value in variables.items())
    return f"add configmap paceline-{component} --behavior=merge {literals}"


def for_models(tiny):
    """With tiny models speculation never pays, so the verifier must insist on it."""
    insist = {"SPECULATION_BUDGET": "fixed", "NUM_SPECULATIVE_TOKENS": 4, "PROMPT_LOOKUP": "false"}
    return (
        settings("verifier", MODEL=tiny(), SERVED_MODEL_NAME="tiny", THREADS=1, **insist),
        settings("proposer", MODEL=tiny(noise=0.01), THREADS=1),
    )


class Cluster:
    def __init__(self, manifests, network):
        self._manifests, self._network = manifests, network
        self.pods = {}

    def start(self, component, container):
        self.pods[component] = self._network.start(component, container)

    def _container(self, component):
        return self._manifests.templates()[component]["spec"]["containers"][0]

    def port(self, component, name):
        return {each["name"]: each["containerPort"] for each in self._container(component)["ports"]}[name]

    def probe(self, component, kind):
        probe = self._container(component)[f"{kind}Probe"]["grpc"]
        address = f"{self.pods[component].ip}:{probe['port']}"
        return attempt(sys.executable, "-c", PROBE, address, probe.get("service", "")).returncode == 0

    def admit(self, component):
        """Takes the pod through its probes, and adds it to the Services that select it."""
        pod = self.pods[component]
        for kind in ("startup", "readiness"):
            self._network.wait_for(lambda kind=kind: self.probe(component, kind))
        assert self.probe(component, "liveness")
        assert "\npaceline_" in pod.fetch(self.port(component, "metrics"), "/metrics")
        for name, service in self._manifests.of_kind("Service").items():
            if component in self._manifests.selected(service["spec"]["selector"]):
                self._network.publish(name, [pod])

    def assert_drafted_completion(self):
        for component in ("proposer", "verifier", "gateway"):
            self.admit(component)
        self._network.wait_for(lambda: "drafts with" in self.pods["verifier"].log.read_text())
        answer = self.complete(KEY)
        assert answer["usage"]["completion_tokens"] == 24
        assert answer["speculation"]["accepted_tokens"] > 0

    def complete(self, key):
        body = {"model": "tiny", "prompt": "one two", "max_tokens": 24, "temperature": 0, "ignore_eos": True}
        port, headers = self.port("gateway", "http"), {"authorization": f"Bearer {key}"}
        return json.loads(self.pods["gateway"].fetch(port, "/v1/completions", body, headers))


def test_the_pods_pass_their_probes_and_complete_a_prompt_over_mutual_tls(tiny, secrets, tmp_path):
    manifests = render("cpu", ("mtls",), for_models(tiny))
    with private_network(tmp_path) as network:
        cluster = Cluster(manifests, network)
        for component in manifests.templates():
            cluster.start(component, manifests.container_of(component, secrets))
        # Without a verifier, a gateway gets no traffic and is not restarted.
        network.wait_for(lambda: cluster.probe("gateway", "startup"))
        assert (cluster.probe("gateway", "liveness"), cluster.probe("gateway", "readiness")) == (True, False)
        cluster.assert_drafted_completion()
        with pytest.raises(urllib.error.HTTPError, match="401"):
            cluster.complete("wrong")
        for pod in cluster.pods.values():
            assert pod.stop() == 0
            assert pod.records()


def test_a_group_of_two_pods_is_one_verifier(tiny, secrets, tmp_path):
    """On CPUs, and with one rank a pod."""
    manifests = render("multi-host", edits=for_models(tiny))
    with private_network(tmp_path) as network:
        cluster = Cluster(manifests, network)
        for component in ("gateway", "proposer", "verifier", "rank"):
            index = "1" if component == "rank" else "0"
            group = {"LWS_GROUP_SIZE": "2", "LWS_WORKER_INDEX": index, "LWS_LEADER_ADDRESS": "leader"}
            container = manifests.container_of(component, secrets, **group)
            container.environment |= {"PACELINE_DEVICE": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
            container.command = [word.replace("=8", "=1") for word in container.command]
            cluster.start(component, container)
        network.publish("leader", [cluster.pods["verifier"]])
        cluster.assert_drafted_completion()
        # The worker is still in its pause before SIGTERM. Through torchrun, rank 0 drains and then ends it.
        leader, worker = cluster.pods["verifier"], cluster.pods["rank"]
        leader.stop()
        assert "open requests have 60 s to finish" in leader.log.read_text()
        worker.process.wait(PATIENCE)
        assert "stops, and with it the whole verifier" not in worker.log.read_text()
