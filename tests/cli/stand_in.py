"""`paceline up` with the real supervision and the real gateway, and stand-ins for what needs a model.

Without arguments this is `up`; with them, one of its children. FAULT names what goes wrong.
"""

import os
import signal
import sys
import time
from functools import partial

from paceline.v1 import generation_pb2 as pb
from paceline_cli.child import exit_with_parent
from paceline_cli.commands import up
from paceline_cli.launch import local_stack
from paceline_cli.main import main
from paceline_services.serving.process import run_service
from paceline_services.settings import ServerSettings
from tests.gateway.fake_verifier import FakeVerifier

FAULT = os.environ.get("FAULT")


def child(command, *arguments):
    exit_with_parent()
    os.write(2, f"started {command} {os.getpid()}\n".encode())
    handed_on = {"PACELINE_API_KEY"} if command == "gateway" else set()
    assert {name for name in os.environ if name.startswith("PACELINE_")} <= handed_on
    if command == FAULT:
        sys.exit(f"the {command} cannot work")
    if command == "gateway":
        main([command, *arguments])
    elif command == "verifier":
        state = pb.PROPOSER_STATE_REFUSED if FAULT == "refused" else pb.PROPOSER_STATE_READY
        proposer = pb.ProposerStatus(state=state, drafts=["small"], detail="other ids")
        fake = FakeVerifier(
            backend="fake kernels", proposers=[proposer], ready=FAULT not in ("loading", "proposer")
        )
        port = next(int(each.partition("=")[2]) for each in arguments if each.startswith("--grpc-port="))
        run_service(fake.attach, ServerSettings(grpc_port=port))
    elif command == "proposer":
        if FAULT == "stubborn":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(3600)


if __name__ == "__main__":
    if sys.argv[1:]:
        child(*sys.argv[1:])
    else:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        up.run_stack = partial(local_stack.run_stack, program=[sys.executable, "-m", "tests.cli.stand_in"])
        up._EXIT_SECONDS = 1.0
        main(["up", "--port=0", "--grpc-port=0", "--metrics-port=0", "--drain-timeout=0"])
