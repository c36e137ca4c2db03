"""API keys from other servers' environment variables, such as VLLM_API_KEY."""

import re
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from paceline_cli.commands import up
from paceline_cli.flags.keys import KEY_VARIABLES
from tests.cli.test_flags import paceline
from tests.cli.test_up import running_up


@pytest.fixture(params=[["gateway", "--verifier", "127.0.0.1:1"], ["up", "m"]], ids=["gateway", "up"])
def start(request, monkeypatch):
    """Returns the keys that the command would serve with, or None if it refuses, and what it printed."""
    started = []

    async def run_stack(plan, supervisor):
        started.append(plan.api)

    monkeypatch.setattr(up, "run_stack", run_stack)
    monkeypatch.setattr("paceline_gateway.app.run", lambda settings, server: started.append(settings))
    monkeypatch.setattr("paceline_cli.commands.services.configure_logging", lambda service, **options: None)

    def run(*flags, **variables):
        output = paceline(*request.param, *flags, **dict.fromkeys(KEY_VARIABLES) | variables).output
        return started.pop().api_keys if started else None, output

    return run


@pytest.mark.parametrize("name", ["VLLM_API_KEY", "APHRODITE_API_KEY", "PACELINE_API_KEYS"])
def test_the_variable_makes_its_key_required_unless_it_is_empty(start, name):
    assert start(**{name: "hunter2"}, PACELINE_API_KEY="") == (("hunter2",), "")
    assert start(**{name: ""}) == ((), "")


def test_our_own_keys_override_it_with_a_warning(start, tmp_path):
    (tmp_path / "keys").write_text("listed")
    for (keys, output), expected in [
        (start("--api-key", "ours", VLLM_API_KEY="hunter2"), ("ours",)),
        (start(PACELINE_API_KEY="ours", VLLM_API_KEY="hunter2"), ("ours",)),
        (start("--api-key-file", str(tmp_path / "keys"), VLLM_API_KEY="hunter2"), ()),
    ]:
        assert keys == expected
        assert output.count("VLLM_API_KEY is not read") == 1
        assert "hunter2" not in output
    assert start("--api-key", "same", VLLM_API_KEY="same") == (("same",), "")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("VLLM_API_KEY", '"hunter2"'),
        ("VLLM_API_KEY", " "),
        ("PACELINE_API_KEY", ","),
        ("PACELINE_API_KEY", " "),
    ],
)
def test_a_variable_without_a_valid_key_does_not_leave_the_server_open(start, name, value):
    keys, output = start(**{name: value})
    assert keys is None
    assert name in output
    assert "hunter2" not in output


def test_llamas_variable_is_warned_of_only_if_the_server_is_open(start):
    keys, output = start(LLAMA_API_KEY="hunter2")
    assert (keys, output.count("LLAMA_API_KEY is not read")) == ((), 1)
    assert "hunter2" not in output
    assert start(LLAMA_API_KEY="hunter2", VLLM_API_KEY="k") == (("k",), "")


@pytest.mark.slow
def test_the_gateway_of_up_requires_vllms_key():
    with running_up(VLLM_API_KEY="hunter2") as running:
        running.read_until("Ctrl-C")
        url = re.search(r"OpenAI API: +(\S+)", running.output)[1] + "/models"
        with pytest.raises(HTTPError, match="401"):
            urlopen(url)
        with urlopen(Request(url, headers={"Authorization": "Bearer hunter2"})) as response:
            assert response.status == 200
    assert "hunter2" not in running.output


@pytest.mark.slow
def test_up_and_its_gateway_warn_once_between_them():
    with running_up(LLAMA_API_KEY="hunter2") as running:
        running.read_until("Ctrl-C")
    assert running.output.count("LLAMA_API_KEY") == 1
