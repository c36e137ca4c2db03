"""What an API server cannot know: that the objects fit each other."""

import pytest
import yaml

from paceline_services.network.addresses import split_address
from tests.deploy.manifests import VARIANTS, render, variant
from tests.deploy.programs import ROOT

pytestmark = pytest.mark.deploy

GROUP = {"LWS_GROUP_SIZE": "2", "LWS_WORKER_INDEX": "0", "LWS_LEADER_ADDRESS": "leader"}
NAMESPACE = "kubernetes.io/metadata.name"


@pytest.fixture(params=VARIANTS)
def manifests(request):
    return variant(request.param)


def container(manifests, component):
    return manifests.templates()[component]["spec"]["containers"][0]


def ports(manifests, component):
    return {each["name"]: each["containerPort"] for each in container(manifests, component).get("ports", [])}


def may_connect(manifests, source, target, port):
    """Either end is a component, or else the name of another namespace."""

    def matches(peer, other):
        if "podSelector" in peer:
            return other in manifests.selected(peer["podSelector"]["matchLabels"])
        return peer["namespaceSelector"]["matchLabels"] == {NAMESPACE: other}

    def allows(own, other, direction, peers):
        policies = [
            policy["spec"]
            for policy in manifests.of_kind("NetworkPolicy").values()
            if own in manifests.selected(policy["spec"]["podSelector"]["matchLabels"])
            and direction.title() in policy["spec"]["policyTypes"]
        ]
        return not policies or any(
            (peers not in rule or any(matches(peer, other) for peer in rule[peers]))
            and ("ports" not in rule or any(each["port"] == port for each in rule["ports"]))
            for policy in policies
            for rule in policy.get(direction, [])
        )

    return allows(source, target, "egress", "to") and allows(target, source, "ingress", "from")


@pytest.mark.parametrize(("caller", "callee"), [("gateway", "verifier"), ("verifier", "proposer")])
def test_each_service_finds_the_next_through_a_headless_service(manifests, caller, callee):
    address = manifests.container_of(caller, **GROUP).environment[f"PACELINE_{callee.upper()}"]
    name, port = split_address(address)
    service = manifests.of_kind("Service")[name]["spec"]
    assert service["clusterIP"] == "None"
    assert manifests.selected(service["selector"]) == {callee}
    assert ports(manifests, callee)["grpc"] == port
    assert name not in manifests.of_kind("LeaderWorkerSet")  # its controller would take the name


def test_the_policies_open_only_the_paths_that_are_used(manifests):
    components = list(manifests.templates())
    callers = [*components, "monitoring", "elsewhere"]
    found = {
        (source, target, name)
        for source in callers
        for target in components
        for name, port in ports(manifests, target).items()
        if may_connect(manifests, source, target, port)
    }
    ranks = manifests.selected({"leaderworkerset.sigs.k8s.io/name": "paceline-group"})
    assert found == {
        ("gateway", "verifier", "grpc"),
        ("verifier", "proposer", "grpc"),
        *((source, "gateway", name) for source in ("monitoring", "elsewhere") for name in ("http", "grpc")),
        *(("monitoring", target, "metrics") for target in ("gateway", "verifier", "proposer")),
        *((source, "verifier", name) for source in ranks for name in ("grpc", "metrics")),
    }
    assert all(may_connect(manifests, one, other, 29500) for one in ranks for other in ranks)
    for component in components:
        assert may_connect(manifests, component, "kube-system", 53)
        assert may_connect(manifests, component, "elsewhere", 443) == (component != "gateway")
        assert not may_connect(manifests, component, "elsewhere", 80)


def test_a_pod_has_time_to_drain_and_one_disruption_budget(manifests):
    budgets = [each["spec"]["selector"] for each in manifests.of_kind("PodDisruptionBudget").values()]
    for component, template in manifests.templates().items():
        pause = container(manifests, component)["lifecycle"]["preStop"]["sleep"]["seconds"]
        drain = float(manifests.container_of(component, **GROUP).environment["PACELINE_DRAIN_TIMEOUT"])
        needed = pause if component == "rank" else pause + drain
        assert needed < template["spec"]["terminationGracePeriodSeconds"]
        assert sum(component in manifests.selected(each["matchLabels"]) for each in budgets) == 1
        assert template["spec"]["enableServiceLinks"] is False


def test_every_workload_has_an_autoscaler_whose_metrics_the_adapter_defines(manifests):
    rules = yaml.safe_load((ROOT / "monitoring/prometheus-adapter.yml").read_text())["rules"]["custom"]
    scalers = [each["spec"] for each in manifests.of_kind("HorizontalPodAutoscaler").values()]
    workloads = [each for each in manifests if each["kind"] in ("Deployment", "LeaderWorkerSet")]
    assert {tuple(sorted(each["scaleTargetRef"].values())) for each in scalers} == {
        tuple(sorted([each["apiVersion"], each["kind"], each["metadata"]["name"]])) for each in workloads
    }
    assert not any("replicas" in each["spec"] for each in workloads)  # every apply would reset it
    used = {metric["pods"]["metric"]["name"] for each in scalers for metric in each["metrics"]}
    assert used == {rule["name"]["as"] for rule in rules}


def test_a_group_starts_a_rank_for_each_gpu_and_only_its_leader_is_probed():
    manifests = variant("multi-host")
    for component in ("verifier", "rank"):
        gpus = container(manifests, component)["resources"]["limits"]["nvidia.com/gpu"]
        command = manifests.container_of(component, **GROUP).command
        assert {f"--nproc-per-node={gpus}", f"--tensor-parallel-size={gpus}"} <= set(command)
        assert sum(key.endswith("Probe") for key in container(manifests, component)) == (
            3 if component == "verifier" else 0
        )


def test_the_operator_gets_every_metrics_port_the_rules_and_the_dashboard():
    manifests = variant("prometheus-operator")
    monitor = manifests.of_kind("PodMonitor")["paceline"]["spec"]
    assert manifests.selected(monitor["selector"]["matchLabels"]) == {"gateway", "verifier", "proposer"}
    assert all(
        monitor["podMetricsEndpoints"][0]["port"] in ports(manifests, c) for c in manifests.templates()
    )
    rules = yaml.safe_load((ROOT / "monitoring/alerts.yml").read_text())
    assert manifests.of_kind("PrometheusRule")["paceline"]["spec"] == rules
    dashboard = (ROOT / "monitoring/grafana/dashboards/paceline.json").read_text()
    assert manifests.of_kind("ConfigMap")["paceline-dashboard"]["data"] == {"paceline.json": dashboard}


@pytest.mark.parametrize(("overlay", "image"), [("cpu", "cpu"), ("gpu", "cuda"), ("multi-host", "cuda")])
def test_images_and_models_can_be_set_without_writing_yaml(overlay, image):
    edits = (
        f"set image paceline-model-{image}=team/paceline-model-{image}:7",
        "add configmap paceline-verifier --behavior=merge --from-literal=PACELINE_MODEL=other",
    )
    manifests = render(overlay, edits=edits)
    for component in manifests.templates().keys() - {"gateway"}:
        assert container(manifests, component)["image"] == f"team/paceline-model-{image}:7"
        model = manifests.container_of(component, **GROUP).environment["PACELINE_MODEL"]
        assert (model == "other") == (component != "proposer")
