"""Reads the Dockerfile, and carries out its instructions in a folder."""

import json
import os
import re
import shutil
import string
import venv
from functools import cache

from tests.deploy.programs import ROOT, run

# They change the system, so the host's compiler and user stand in.
_NOT_RUN = ("apt-get", "useradd")


@cache
def stages():
    """Each stage's parent and its (instruction, text) pairs."""
    found = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        instruction, _, text = line.partition(" ")
        if instruction == "FROM":
            parent, _, name = text.split()
            found[name] = parent, (instructions := [])
        elif instruction.isupper():
            instructions.append((instruction, text))
    return found


def instructions_of(stage, kind=None):
    """With those that it inherits."""
    if stage not in stages():
        return []
    parent, own = stages()[stage]
    return [*instructions_of(parent, kind), *(each for each in own if kind in (None, each[0]))]


def entrypoint(stage):
    return json.loads(instructions_of(stage, "ENTRYPOINT")[-1][1])


def environment(stage):
    return dict(each.split("=", 1) for _, text in instructions_of(stage, "ENV") for each in text.split())


def copy_context(folder):
    """What .dockerignore lets through. It ignores everything, and then names exceptions."""
    first, *rules = re.findall(r"^[^#\n].*", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert first == "*"
    ignore = shutil.ignore_patterns(*(rule.removeprefix("**/") for rule in rules if rule[0] != "!"))
    folder.mkdir()
    for name in (rule[1:] for rule in rules if rule[0] == "!"):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=ignore)
        else:
            shutil.copy(ROOT / name, folder)


class Builder:
    """A new virtual environment plays the base image, and `root` plays each stage's / in turn."""

    def __init__(self, folder):
        self._folder = folder
        self.root = folder / "root"
        copy_context(folder / "context")
        venv.create(folder / "base", with_pip=True, symlinks=True)

    def build(self, stage):
        """Leaves the stage's files in `root`, and returns its environment."""
        instructions = instructions_of(stage)
        for earlier in dict.fromkeys(re.findall(r"--from=([\w-]+)", str(instructions))):
            self.build(earlier)
            self.root.rename(self._folder / earlier)
        self.root.mkdir()
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        variables["PATH"], here = f"{self._folder}/base/bin:{os.defpath}", self.root
        for instruction, text in instructions:
            local = re.sub(r"/(opt|source)\b", rf"{self.root}/\1", text)
            if instruction == "ENV":
                expanded = string.Template(local).substitute(variables)
                variables |= dict(each.split("=", 1) for each in expanded.split())
            elif instruction == "WORKDIR":
                (here := here / local).mkdir()
            elif instruction == "COPY":
                self._copy(text.split(), here)
            elif instruction == "RUN" and not text.startswith(_NOT_RUN):
                run("sh", "-c", local, cwd=here, env=variables)
        return variables

    def _copy(self, words, here):
        stage = words.pop(0).removeprefix("--from=") if words[0].startswith("--from=") else "context"
        *sources, target = words
        target = self.root / target[1:] if target.startswith("/") else here / target
        for source in (self._folder / stage / each.lstrip("/") for each in sources):
            if source.is_dir():
                for link in (each for each in source.rglob("*") if each.is_symlink()):
                    (target / link.relative_to(source)).unlink(missing_ok=True)
                shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
            else:
                shutil.copy(source, target)
