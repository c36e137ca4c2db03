import asyncio
import re
import signal
import sys
from pathlib import Path

import pytest

from paceline_services.network.transport import open_channel
from tests.services.slow_service import is_serving


@pytest.mark.parametrize(
    ("mode", "number"), [("serve", signal.SIGTERM), ("load", signal.SIGINT), ("stall", signal.SIGTERM)]
)
async def test_a_signal_ends_the_process_with_status_0_even_while_it_loads_or_is_stalled(mode, number):
    program = Path(__file__).with_name("slow_service.py")
    process = await asyncio.create_subprocess_exec(
        sys.executable, program, mode, stderr=asyncio.subprocess.PIPE
    )
    try:
        while not (found := re.search(r"gRPC on (\S+),", line := (await process.stderr.readline()).decode())):
            assert line, "the service ended before it listened"
        async with open_channel(found[1]) as channel:
            assert await is_serving(channel) == (mode != "load")
        process.send_signal(number)
        assert await asyncio.wait_for(process.wait(), 60) == 0
    finally:
        if process.returncode is None:
            process.kill()
