"""The compose file, as Compose itself reads it."""

import json
import os
import shutil
from pathlib import Path

from tests.deploy import dockerfile
from tests.deploy.containers import Container
from tests.deploy.programs import ROOT, run


def read_services(folder, *overrides, **variables):
    """From a copy in `folder`, so that only the .env files of the test count."""
    files = ["docker-compose.yml", *overrides]
    for name in files:
        shutil.copy(ROOT / name, folder)
    for name in ("docker", "monitoring"):
        shutil.copytree(ROOT / name, folder / name)
    flags = [f"--file={name}" for name in files]
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder)} | variables
    text = run("docker-compose", *flags, "config", "--format=json", cwd=folder, env=environment)
    return json.loads(text)["services"]


def container_of(service):
    stage = service.get("build", {}).get("target")
    entrypoint = dockerfile.entrypoint(stage) if stage else [service["image"].split("/")[1].split(":")[0]]
    given = {name: value for name, value in service.get("environment", {}).items() if value is not None}
    mounts = {each.split(":")[0]: None for each in service["tmpfs"]}
    for volume in service.get("volumes", []):
        mounts[volume["target"]] = Path(volume["source"]) if volume["type"] == "bind" else None
    return Container([*entrypoint, *service["command"]], dockerfile.environment(stage) | given, mounts)
