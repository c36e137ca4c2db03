"""Schemathesis sends what the OpenAPI description allows and what it forbids."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from tests.stack.harness import drafting, metric

pytestmark = pytest.mark.slow

# Left alone, nearly every request would name an unknown model or ask for the impossible, and end early.
HOOKS = """
import schemathesis

@schemathesis.hook
def map_body(context, body):
    if isinstance(body, dict) and len(repr(body)) % 4:
        kept = sorted(body.keys() - {"model"})[len(repr(body)) % 7 :: 7]
        kept += ["prompt", "messages", "input", "max_tokens", "tokens"]
        return {name: body[name] for name in body if name in kept}
    return body
"""


async def test_no_request_gets_a_5xx_and_every_answer_fits_the_description(tiny, tmp_path, caplog):
    (tmp_path / "hooks.py").write_text(HOOKS)
    (tmp_path / "schemathesis.toml").write_text('hooks = "hooks"')
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    async with drafting(tiny(max_position_embeddings=64), tiny(noise=0.01)) as stack:
        command = [
            *(Path(sys.executable).with_name("schemathesis"), "run"),
            f"{stack.gateway.service.http_url}/openapi.json",
            *(f"--checks={checks}", "--phases=examples,fuzzing", "--seed=1", "--max-examples=100"),
            *("--generation-database=none", "--suppress-health-check=all", "--no-color"),
        ]
        run = await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        for method in ("/v1/completions", "/v1/chat/completions", "/tokenize"):
            assert metric(stack.gateway, "gateway_requests_total", method=method, code="OK") > 1
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
