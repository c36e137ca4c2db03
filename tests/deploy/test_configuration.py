"""The compose file and the monitoring files, and every command line that any of the files holds."""

import json

import pytest
import yaml

from paceline_cli.main import main
from paceline_services.settings import ServerSettings
from tests.deploy import dockerfile
from tests.deploy.compose import container_of, read_services
from tests.deploy.manifests import VARIANTS, variant
from tests.deploy.programs import ROOT, run

pytestmark = pytest.mark.deploy

OURS = ("gateway", "verifier", "proposer")


def assert_understood(container, monkeypatch):
    """A misspelt flag would stop the service, and a misspelt variable would do nothing."""
    name, *arguments = container.command[container.command.index("paceline") + 1 :]
    variables = {key: value for key, value in container.environment.items() if key.startswith("PACELINE_")}
    assert variables.keys() <= {parameter.envvar for parameter in main.commands[name].params}
    with monkeypatch.context() as patch:
        for key, value in variables.items():
            patch.setenv(key, value)
        assert main.commands[name].make_context(name, arguments).params["host"] == "0.0.0.0"


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    return read_services(tmp_path_factory.mktemp("compose"))


def test_ports_are_published_on_loopback_only_and_never_by_a_service_that_scales(services):
    published = {name: {port["host_ip"] for port in each.get("ports", [])} for name, each in services.items()}
    assert published == {"verifier": set(), "proposer": set()} | {
        name: {"127.0.0.1"} for name in ("gateway", "prometheus", "grafana")
    }
    assert not any("container_name" in each for each in services.values())


def test_the_models_share_a_cache_and_every_service_has_time_to_drain(services):
    for name in ("verifier", "proposer"):
        (volume,) = services[name]["volumes"]
        cache = dockerfile.environment(services[name]["build"]["target"])["HF_HOME"]
        assert (volume["source"], volume["target"]) == ("models", cache)
    for name in OURS:
        assert float(services[name]["stop_grace_period"].removesuffix("s")) > ServerSettings().drain_timeout


@pytest.mark.parametrize("source", ["shell", ".env", "own file"])
def test_a_key_or_a_token_reaches_the_services_that_need_it_and_no_others(tmp_path, source):
    needed = {"gateway": "PACELINE_API_KEY", "verifier": "HF_TOKEN", "proposer": "HF_TOKEN"}
    shell = {}
    for name, variable in needed.items():
        if source == "shell":
            shell[variable] = "secret"
        else:
            with (tmp_path / (".env" if source == ".env" else f"{name}.env")).open("a") as file:
                file.write(f"{variable}=secret\n")
    assert {
        (name, variable): value
        for name, service in read_services(tmp_path, **shell).items()
        for variable, value in service.get("environment", {}).items()
        if variable in needed.values()
    } == dict.fromkeys(needed.items(), "secret")


def test_the_services_understand_the_compose_file(services, monkeypatch):
    for name in OURS:
        assert_understood(container_of(services[name]), monkeypatch)


def test_the_services_understand_the_gpu_override(tmp_path, monkeypatch):
    services = read_services(tmp_path, "docker-compose.gpu.yml")
    for name in ("verifier", "proposer"):
        assert services[name]["build"]["target"] == "model-cuda"
        assert services[name]["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
        assert_understood(container_of(services[name]), monkeypatch)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_services_understand_the_manifests(name, monkeypatch):
    group = {"LWS_GROUP_SIZE": "2", "LWS_WORKER_INDEX": "0", "LWS_LEADER_ADDRESS": "leader"}
    for component in variant(name).templates():
        assert_understood(variant(name).container_of(component, **group), monkeypatch)


def test_grafana_is_pointed_at_the_dashboard_and_at_prometheus(services):
    grafana, folder = services["grafana"], ROOT / "monitoring/grafana"
    mounted = {each["target"]: each["source"] for each in grafana["volumes"]}
    (provider,) = yaml.safe_load((folder / "provisioning/dashboards/paceline.yml").read_text())["providers"]
    assert mounted[provider["options"]["path"]].endswith("monitoring/grafana/dashboards")
    home = grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert home == f"{provider['options']['path']}/paceline.json"
    assert json.loads((folder / "dashboards/paceline.json").read_text())["panels"]
    (source,) = yaml.safe_load((folder / "provisioning/datasources/prometheus.yml").read_text())[
        "datasources"
    ]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"


def test_every_alert_has_a_unit_test_in_which_it_fires_and_the_tests_pass():
    rules, tests = (
        yaml.safe_load((ROOT / f"monitoring/{name}.yml").read_text()) for name in ("alerts", "alerts_test")
    )
    checks = [check for test in tests["tests"] for check in test.get("alert_rule_test", [])]
    assert {rule["alert"] for group in rules["groups"] for rule in group["rules"]} == {
        check["alertname"] for check in checks if check["exp_alerts"]
    }
    run("promtool", "test", "rules", "monitoring/alerts_test.yml")
