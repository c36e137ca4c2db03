"""The released commit, as a folder and as a command."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

COMMIT = "1613eb3"
ROOT = Path(__file__).parents[2]
_PACKAGE_FOLDERS = ("client", "gateway", "verifier", "proposer", "engine", "services", "cli")


def extract(folder):
    """It needs the repository's history."""
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def build_kernels(folder):
    command = [sys.executable, "-c", "import setuptools; setuptools.setup()", "build_ext", "--inplace"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    assert list(folder.glob("engine/paceline_engine/_native*.so"))
    return folder


def python_of(folder):
    """A command that imports that folder's packages in place of the installed ones."""
    path = os.pathsep.join(str(folder / each) for each in _PACKAGE_FOLDERS)
    return ("env", f"PYTHONPATH={path}", sys.executable, "-P")
