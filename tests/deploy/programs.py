"""Running the programs that these tests need."""

import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 180  # seconds; it only turns a hang into a failure


def find(program):
    path = shutil.which(program)
    assert path, f"{program} is not installed; run .ci/install-deploy-programs, then `make test-deploy`"
    return path


def attempt(program, *arguments, **options):
    options = {"cwd": ROOT, "timeout": PATIENCE} | options
    return subprocess.run([find(program), *arguments], capture_output=True, text=True, **options)


def run(program, *arguments, **options):
    result = attempt(program, *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextmanager
def background(log, program, *arguments, **options):
    with log.open("w") as output:
        process = subprocess.Popen([find(program), *arguments], stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for(condition, explain=lambda: ""):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.5)
    return value
