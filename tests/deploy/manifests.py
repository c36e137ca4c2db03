"""The manifests as Kustomize renders them, and a pod as the kubelet would start it."""

import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

import yaml

from tests.deploy import dockerfile
from tests.deploy.containers import Container
from tests.deploy.programs import ROOT, run

OVERLAYS = sorted(path.name for path in (ROOT / "k8s/overlays").iterdir())
# Every component at once, in the order of the manual.
EVERYTHING = ("gpu", "shared-cache", "mtls", "multi-host", "prometheus-operator")


class Manifests(list):
    def of_kind(self, kind):
        return {each["metadata"]["name"]: each for each in self if each["kind"] == kind}

    def templates(self):
        """The pod templates, by component. A LeaderWorkerSet's have the label that its controller adds."""
        found = [each["spec"]["template"] for each in self.of_kind("Deployment").values()]
        for name, group in self.of_kind("LeaderWorkerSet").items():
            for role in ("leaderTemplate", "workerTemplate"):
                template = group["spec"]["leaderWorkerTemplate"][role]
                labels = template["metadata"]["labels"] | {"leaderworkerset.sigs.k8s.io/name": name}
                found.append(template | {"metadata": {"labels": labels}})
        return {each["metadata"]["labels"]["app.kubernetes.io/component"]: each for each in found}

    def selected(self, labels):
        return {
            component
            for component, template in self.templates().items()
            if labels.items() <= template["metadata"]["labels"].items()
        }

    def container_of(self, component, secrets=None, **injected):
        """`secrets` maps names to folders. `injected` are a controller's variables."""
        pod = self.templates()[component]["spec"]
        (container,) = pod["containers"]
        stage = container["image"].split(":")[0].rpartition("paceline-")[2]
        environment = dockerfile.environment(stage) | injected
        for source in container["envFrom"]:
            environment |= self.of_kind("ConfigMap")[source["configMapRef"]["name"]]["data"]
        for each in container.get("env", []):
            if "value" in each:
                environment[each["name"]] = each["value"]
            else:
                assert each["valueFrom"]["secretKeyRef"]["optional"]
        words = [*container.get("command", dockerfile.entrypoint(stage)), *container["args"]]
        command = [re.sub(r"\$\((\w+)\)", lambda match: environment[match[1]], word) for word in words]
        names = {each["name"]: each.get("secret", {}).get("secretName") for each in pod["volumes"]}
        mounts = {
            each["mountPath"]: (secrets or {}).get(names[each["name"]]) for each in container["volumeMounts"]
        }
        return Container(command, environment, mounts)


@cache
def render(overlay, components=(), edits=()):
    """`edits` are the arguments of `kustomize edit` commands, which run in a copy."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("k8s", "monitoring"):
            shutil.copytree(ROOT / name, Path(folder, name))
        here = Path(folder, "k8s/overlays", overlay)
        for edit in (*(f"add component ../../components/{name}" for name in components), *edits):
            run("kustomize", "edit", *edit.split(), cwd=here)
        return Manifests(yaml.safe_load_all(run("kustomize", "build", cwd=here)))


def variant(name):
    return render("cpu", EVERYTHING) if name == "everything" else render(name)


VARIANTS = [*OVERLAYS, "everything"]
