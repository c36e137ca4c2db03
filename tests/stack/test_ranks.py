"""The ways to start a verifier's ranks, and how they end."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import grpc
import psutil
import pytest

from paceline_services.network.addresses import reserved_port
from tests.stack.harness import failure
from tests.stack.models import endless
from tests.stack.processes import COMMAND, client_of, running, started
from tests.stack.prompts import prompt_of, reference

pytestmark = pytest.mark.slow

GROUP_EXIT_SECONDS = 15
CLIENT = """
import json, sys, grpc
from paceline.v1 import generation_pb2 as pb, generation_pb2_grpc as rpc
sampling = {"temperature": 0, "max_tokens": 24}
request = pb.GenerateRequest(tokens={"ids": json.loads(sys.argv[1])}, sampling=sampling)
answer = rpc.GenerationServiceStub(grpc.insecure_channel("10.77.0.4:50051")).Generate(request)
print(json.dumps([list(answer.choices[0].token_ids), answer.speculation.accepted_tokens]))
"""


def still_running(processes, seconds):
    _, alive = psutil.wait_procs(processes, timeout=seconds)
    with suppress(psutil.NoSuchProcess):
        return [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
    return []


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_a_lost_rank_fails_requests_and_ends_the_group(tiny, tmp_path, fault):
    model = tiny(tokenizer=endless(), max_position_embeddings=100_000)
    with (
        started(tmp_path, "verifier", model, "-pp", "2", "--max-num-seqs=1") as verifier,
        started(tmp_path, "gateway", "--verifier", verifier.address) as gateway,
    ):
        gateway.wait_until(lambda: "is ready with" in gateway.output, verifier)
        (rank,) = (each for each in verifier.popen.children() if "verifier" in each.cmdline())
        verifier.descendants.add(rank)
        async with client_of(gateway) as client:
            stream = client.stream(prompt_of(5), max_tokens=None)
            await stream.read()
            rank.send_signal(fault)
            assert still_running([verifier.popen, rank], GROUP_EXIT_SECONDS) == []

            async def rest():
                while await stream.read():
                    pass

            assert (await failure(rest())).code() == grpc.StatusCode.UNAVAILABLE
        assert "the whole verifier" in verifier.output


async def test_torchrun_starts_the_ranks(tiny, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    with (
        reserved_port() as meeting,
        started(
            tmp_path,
            *("verifier", tiny(), "-tp", "2"),
            command=[*torchrun, "--master-addr=127.0.0.1", f"--master-port={meeting}", "-m", "paceline_cli"],
        ) as launcher,
        started(tmp_path, "gateway", "--verifier", launcher.address) as gateway,
    ):
        gateway.wait_until(lambda: "is ready with" in gateway.output, launcher)
        async with client_of(gateway) as client:
            assert (await client.generate(prompt_of(13))).tokens == reference(tiny(), prompt_of(13))
        ranks = launcher.popen.children()
        launcher.popen.terminate()
        assert still_running([launcher.popen, *ranks], GROUP_EXIT_SECONDS) == []
    assert "the whole verifier" not in launcher.output


def test_a_rank_whose_rank_0_never_comes_ends_at_the_second_signal(tiny, tmp_path):
    command = [*COMMAND, "verifier", tiny(), "-tp", "2"]
    meeting = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    with (
        reserved_port() as port,
        running(tmp_path / "rank.log", *command, **meeting, MASTER_PORT=str(port)) as rank,
    ):
        for awaited in ("is waiting for the others", "signal it again"):
            rank.wait_until(lambda awaited=awaited: awaited in rank.output)
            rank.popen.send_signal(signal.SIGINT)
        assert rank.popen.wait(GROUP_EXIT_SECONDS) == 1


@contextmanager
def network(hosts):
    """A namespace for each host, with the addresses 10.77.0.1 and up. Yields how to run a command on each."""
    switch, *names = (f"paceline-{os.getpid()}-{index}" for index in range(hosts + 1))

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True, capture_output=True)

    with ExitStack() as undo:
        try:
            for name in (switch, *names):
                ip(f"netns add {name}")
                undo.callback(ip, f"netns delete {name}")
            ip(f"-n {switch} link add hub up type bridge")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.decode().strip()}")
        for index, name in enumerate(names, 1):
            ip(f"-n {switch} link add port{index} up master hub type veth peer name eth0 netns {name}")
            for line in (f"address add 10.77.0.{index}/24 dev eth0", "link set eth0 up", "link set lo up"):
                ip(f"-n {name} {line}")
        yield [("ip", "netns", "exec", name, *COMMAND) for name in names]


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="network namespaces need root and ip")
def test_ranks_proposer_and_gateway_each_on_a_host_of_their_own(tiny, tmp_path):
    model = tiny(tokenizer=endless())
    verifier = ["verifier", model, "-tp", "2", "--host=10.77.0.1", "--proposer=10.77.0.3:50053"]
    verifier += ["--speculation-budget=fixed", "--num-speculative-tokens=4", "--max-draft-wait=20"]
    meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500"}
    with network(4) as (first, second, third, fourth), ExitStack() as stack:

        def start(name, *command, **variables):
            return stack.enter_context(running(tmp_path / name, *command, **variables))

        def ask(*arguments):
            command = [*third, *arguments, "--address=10.77.0.4:50051"]
            return subprocess.run(command, capture_output=True, text=True, timeout=60)

        ranks = [
            start(f"rank{n}", *on, *verifier, RANK=str(n), **meeting) for n, on in enumerate((first, second))
        ]
        proposer = start("proposer", *third, "proposer", model, "--host=10.77.0.3")
        gateway = start("gateway", *fourth, "gateway", "--host=10.77.0.4", "--verifier=10.77.0.1:50052")
        for condition in (
            lambda: "is ready with" in gateway.output,
            lambda: "10.77.0.3:50053: ready" in ask("status").stdout and not ask("health").returncode,
        ):
            gateway.wait_until(condition, proposer, *ranks)

        prompt = prompt_of(13)
        python = third[: -len(COMMAND) + 1]
        tokens, accepted = json.loads(
            subprocess.check_output([*python, "-c", CLIENT, json.dumps(prompt)], timeout=60)
        )
        assert tokens == reference(model, prompt)
        assert accepted > 12

        ranks[0].popen.terminate()
        assert [rank.popen.wait(GROUP_EXIT_SECONDS) for rank in ranks] == [0, 0]
