"""The `paceline` command, with forward passes that take a while and can go wrong.

SIGUSR1 stalls them, and a second one ends the stall. A step that reads a marked prompt raises or crashes.
"""

import os
import signal
import threading
import time

RAISES, CRASHES = [11] * 5, [13] * 5
_STEP_SECONDS = 0.004


def main():
    from paceline_cli.main import main as paceline
    from paceline_engine.runner import Runner

    run, moving = Runner.run, threading.Event()
    moving.set()

    def faulty(runner, spans, moves=None):
        moving.wait()
        time.sleep(_STEP_SECONDS)
        prompts = [list(span.tokens) for span in spans if not span.start]
        if CRASHES in prompts:
            os.kill(os.getpid(), signal.SIGKILL)
        if RAISES in prompts:
            raise RuntimeError("a planted fault")
        return run(runner, spans, moves)

    Runner.run = faulty
    signal.signal(signal.SIGUSR1, lambda *_: moving.clear() if moving.is_set() else moving.set())
    paceline()


if __name__ == "__main__":
    main()
