"""A real kube-apiserver judges the manifests. It has no nodes, so nothing that it accepts runs."""

import copy
import json
import secrets
from pathlib import Path

import pytest
import yaml

from paceline_services.network.addresses import reserved_port
from tests.deploy.manifests import VARIANTS, variant
from tests.deploy.programs import attempt, background, run, wait_for

pytestmark = pytest.mark.deploy


def definition(group, kind, spec):
    schema = {"type": "object", "properties": {"spec": {"type": "object", "properties": spec}}}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    names = {"kind": kind, "plural": f"{kind.lower()}s"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names['plural']}.{group}"},
        "spec": {"group": group, "names": names, "scope": "Namespaced", "versions": [version]},
    }


def pod(name, template):
    metadata = template["metadata"] | {"name": name, "namespace": "paceline"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


@pytest.fixture(scope="module")
def ports():
    with reserved_port() as store, reserved_port() as peers, reserved_port() as port:
        yield store, peers, port


@pytest.fixture(scope="module")
def submit(tmp_path_factory, ports):
    """`submit(objects)` is the result of a strict dry run on the server, in which a warning is an error."""
    folder, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex(16)
    store, peers, port = ports
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    etcd = [f"--{kind}-client-urls=http://127.0.0.1:{store}" for kind in ("listen", "advertise")]
    etcd += [f"--listen-peer-urls=http://127.0.0.1:{peers}", "--data-dir=etcd"]
    server = [
        f"--etcd-servers=http://127.0.0.1:{store}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--cert-dir=certificates",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--service-account-issuer=paceline-test",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
    ]
    client = [f"--server=https://127.0.0.1:{port}", f"--token={token}", "--kubeconfig=/dev/null"]
    client += ["--certificate-authority=certificates/apiserver.crt", "--cache-dir=cache"]

    def kubectl(*arguments, objects=()):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects)})
        return attempt("kubectl", *client, *arguments, input=text, cwd=folder)

    def logs():
        return "\n".join(f"--- {log.name}\n{log.read_text()}" for log in folder.glob("*.log"))

    def ready(*processes):
        assert all(each.poll() is None for each in processes), logs()
        return kubectl("get", "--raw=/readyz").stdout == "ok"

    with (
        background(folder / "etcd.log", "etcd", *etcd, cwd=folder) as storing,
        background(folder / "apiserver.log", "kube-apiserver", *server, cwd=folder) as serving,
    ):
        wait_for(lambda: ready(storing, serving), logs)
        kinds = yaml.safe_load(Path(__file__).with_name("custom_resources.yaml").read_text())
        namespace = variant("cpu").of_kind("Namespace")["paceline"]
        for result in (
            kubectl("create", "-f-", objects=[namespace, *(definition(**each) for each in kinds)]),
            kubectl("create", "serviceaccount", "default", "--namespace=paceline"),  # a controller's job
            kubectl("wait", "--for=condition=Established", "crd", "--all"),
        ):
            assert result.returncode == 0, result.stderr
        strictly = ["--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors"]
        yield lambda objects: kubectl("apply", "-f-", *strictly, objects=objects)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_server_accepts_every_object_and_would_admit_every_pod(submit, name):
    manifests = variant(name)
    # Pod Security is enforced on pods, which only a controller would create.
    objects = [*manifests, *(pod(*each) for each in manifests.templates().items())]
    result = submit(objects)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(result.stdout.splitlines()) == len(objects)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"livenesProbe": {}}, "livenesProbe"),
        ({"securityContext": {}}, 'violates PodSecurity "restricted'),
        ({"resources": {"requests": {"cpu": "2"}, "limits": {"cpu": "1"}}}, "less than or equal to"),
    ],
)
def test_the_server_is_strict_enough_to_notice_a_mistake(submit, change, complaint):
    template = copy.deepcopy(variant("cpu").templates()["verifier"])
    template["spec"]["containers"][0] |= change
    result = submit([pod("mistaken", template)])
    assert result.returncode == 1
    assert complaint in result.stderr
