"""The client as a user's program meets it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.client.recorder import recording

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
MISTAKES = [
    'client.generate("x", max_token=1)',
    'client.stream("x", temperature="hot")',
    'client.generate("x", speculation={"depth": 1})',
    'client.generate("x").choices[0].finish_reason == "done"',
]


def test_the_client_needs_only_grpc_and_protobuf_and_can_be_made_before_its_event_loop():
    code = (
        "import asyncio, sys\n"
        "sys.modules.update(dict.fromkeys(['google.rpc', 'grpc_status', 'grpc_tools']))\n"
        "import paceline\n"
        "client = paceline.AsyncClient(sys.argv[1])\n"
        "print(asyncio.run(client.generate('x')).text)\n"
        "print([name for name in sys.modules if name.startswith(('torch', 'numpy', 'paceline_', 'click'))])"
    )
    with recording() as server:
        assert (
            subprocess.check_output([sys.executable, "-c", code, server.address], text=True) == "hello\n[]\n"
        )


def test_the_manuals_examples_type_check_and_mistakes_do_not(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    assert examples
    # Strict mypy reports an ignore that is not needed, so each of these lines must be an error.
    program = tmp_path / "program.py"
    program.write_text("\n".join([*examples, *(f"{line}  # type: ignore" for line in MISTAKES)]))
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", program],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(ROOT / "client")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
