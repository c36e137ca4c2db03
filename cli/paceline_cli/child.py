"""The entry point of `up`'s child processes: the ordinary command line, but it exits when the parent dies."""

import os
import signal
import threading


def exit_with_parent() -> None:
    """End this process, and any that it starts, when stdin closes.

    The parent holds the only other end of that pipe, so it closes however the parent dies, SIGKILL included.
    """

    def watch() -> None:
        while os.read(0, 1024):
            pass
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


if __name__ == "__main__":
    exit_with_parent()
    from paceline_cli.main import main

    main(prog_name="paceline")
