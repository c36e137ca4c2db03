"""All that a program could use of the release still exists."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release.checkout import ROOT, python_of

# Prints each export, each public member of one, and each parameter of those.
_DESCRIBE = """
import dataclasses, inspect, json, paceline

def names(prefix, thing):
    yield prefix
    if inspect.isfunction(thing):
        for place, each in enumerate(inspect.signature(thing).parameters.values()):
            yield f"{prefix}({'' if each.kind > each.VAR_POSITIONAL else place} {each.name})"
    elif inspect.isclass(thing):
        for name in {*dir(thing), *getattr(thing, "__annotations__", ())}:
            member = inspect.getattr_static(thing, name, None)
            if not name.startswith("_") or (name == "__init__" and inspect.isfunction(member)):
                yield from names(f"{prefix}.{name}", member if inspect.isfunction(member) else None)

found = [each for name in paceline.__all__ for each in names(name, getattr(paceline, name))]
print(json.dumps([paceline.__file__, found]))
"""


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_protos_have_no_breaking_change(release):
    buf = Path(sys.executable).with_name("buf")
    result = subprocess.run([buf, "breaking", "--against", release], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_the_package_has_every_export_member_and_parameter(release):
    file, released = json.loads(output_of(*python_of(release), "-c", _DESCRIBE))
    assert Path(file).is_relative_to(release)
    assert "Client.generate" in released
    assert set(released) - set(json.loads(output_of(sys.executable, "-c", _DESCRIBE))[1]) == set()


@pytest.mark.slow
def test_every_command_has_every_flag(release):
    def help_of(python, *words):
        return output_of(*python, "-m", "paceline_cli", *words, "--help")

    def flags(python, command):
        return set(
            re.findall(r"(?<![\w-])--?[a-z][\w-]*[a-z]\b", help_of(python, command).partition("Options:")[2])
        )

    commands = re.findall(r"^  (\w+) ", help_of(python_of(release)).partition("Commands:")[2], re.MULTILINE)
    assert {"up", "gateway", "verifier", "proposer", "generate"} <= set(commands)
    for command in commands:
        released = flags(python_of(release), command)
        assert "--help" in released
        assert released - flags([sys.executable], command) == set(), command
