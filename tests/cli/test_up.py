import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.request import urlopen

import psutil
import pytest

from paceline_cli.launch.local_stack import _choose_ports
from tests.services.certificates import Authority


class Up:
    def __init__(self, process):
        self.process = process
        self.output = ""

    def read_until(self, *texts):
        while not all(text in self.output for text in texts):
            line = self.process.stdout.readline()
            assert line, f"up ended early:\n{self.output}"
            self.output += line

    def children(self):
        return {name: int(pid) for name, pid in re.findall(r"started (\w+) (\d+)", self.output)}

    def finish(self):
        """Return the exit status, once `up` and every child have ended."""
        # Each child holds the pipe too, so this also waits for them.
        self.output += self.process.stdout.read()
        for pid in self.children().values():
            with suppress(psutil.NoSuchProcess):
                while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)
        return self.process.wait()


@contextmanager
def running_up(fault="", **variables):
    with subprocess.Popen(
        [sys.executable, "-m", "tests.cli.stand_in"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"FAULT": fault, "PACELINE_THREADS": "1"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield Up(process)
        finally:
            process.kill()


def run_suggested_command(up, *flags):
    (command,) = re.findall(r"^  (.* generate .*)$", up.output, re.MULTILINE)
    return subprocess.run([*shlex.split(command), *flags], capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_up_announces_itself_with_a_command_that_works():
    with running_up() as up:
        up.read_until("Ctrl-C")
        assert "fake kernels" in up.output
        (playground,) = re.findall(r"Playground: +(\S+)", up.output)
        with urlopen(playground) as page:
            assert page.headers.get_content_type() == "text/html"
        assert run_suggested_command(up) == "one two three\n"


@pytest.mark.slow
def test_up_turns_ready_behind_keys_and_tls_and_shows_no_key(tmp_path):
    authority = Authority(tmp_path)
    certfile, keyfile = authority.issue("127.0.0.1")
    tls = {"PACELINE_SSL_CERTFILE": certfile, "PACELINE_SSL_KEYFILE": keyfile}
    with running_up(PACELINE_API_KEYS="sk-one,sk-two", **tls) as up:
        up.read_until("Ctrl-C")
        trust = f"--ssl-ca-certs={authority.file}"
        assert run_suggested_command(up, trust, "--api-key=sk-two") == "one two three\n"
        with pytest.raises(subprocess.CalledProcessError) as raised:
            run_suggested_command(up, trust)
        assert "needs a valid key" in raised.value.stderr
        assert "sk-" not in up.output + " ".join(psutil.Process(up.children()["gateway"]).cmdline())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "number", "status"),
    [
        ("", signal.SIGINT, 0),
        ("", signal.SIGHUP, 0),
        ("", signal.SIGKILL, -signal.SIGKILL),
        ("loading", signal.SIGINT, 0),
        ("stubborn", signal.SIGTERM, 0),
    ],
)
def test_a_signal_leaves_no_process_behind(fault, number, status):
    with running_up(fault) as up:
        up.read_until("started proposer", "started verifier", "gRPC on" if fault == "loading" else "Ctrl-C")
        up.process.send_signal(number)
        assert up.finish() == status
    assert "Traceback" not in up.output


def test_a_bad_pair_is_refused_before_any_service_starts():
    with running_up("check") as up:
        assert up.finish() == 1
    assert "the check cannot work" in up.output
    assert list(up.children()) == ["check"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("verifier", "the verifier cannot work"),
        ("proposer", "the proposer cannot work"),
        ("refused", "refused the proposer: other ids"),
    ],
)
def test_a_failed_start_shows_its_error_and_stops_the_rest(fault, message):
    with running_up(fault) as up:
        assert up.finish() == 1
    assert message in up.output
    assert "Paceline is ready" not in up.output


@pytest.mark.slow
def test_a_running_stack_outlives_its_proposer_but_not_its_verifier():
    with running_up() as up:
        up.read_until("started proposer", "Ctrl-C")
        os.kill(up.children()["proposer"], signal.SIGKILL)
        up.read_until("without its drafts")
        assert run_suggested_command(up) == "one two three\n"
        os.kill(up.children()["verifier"], signal.SIGKILL)
        assert up.finish() == 1
    assert "the verifier was killed" in up.output


def test_the_ports_chosen_for_children_stay_reserved_until_they_bind_them():
    plan = SimpleNamespace(
        gateway=SimpleNamespace(host="127.0.0.1", grpc_port=0), api=SimpleNamespace(port=0)
    )
    for port in _choose_ports(plan):
        with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
            stranger.bind(("127.0.0.1", port))
        socket.create_server(("127.0.0.1", port)).close()
