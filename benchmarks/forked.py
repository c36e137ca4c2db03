"""Services with tiny models, forked from a process that has imported torch, so that they start quickly."""

import json
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from paceline_services.network.addresses import reserved_port

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "paceline_cli.main",
        "paceline_proposer.app",
        "paceline_verifier.app",
        "transformers.models.llama.modeling_llama",
        "transformers.models.qwen3_5.modeling_qwen3_5",
    ]
)
MODELS = DENSE, HYBRID = "llama", "qwen3.5"  # the hybrid has an MTP head


class Service:
    """It keeps its ports when it is started again."""

    def __init__(self, name: str, arguments: list[str], log: Path, port: int, metrics_port: int) -> None:
        self.name, self.metrics_port = name, metrics_port
        self.address = f"127.0.0.1:{port}"
        self._arguments = [*arguments, f"--grpc-port={port}", f"--metrics-port={self.metrics_port}"]
        self._log = log
        self.start()

    def start(self) -> None:
        self.process = fork(_serve, self._arguments, self._log)

    def send(self, number: int) -> None:
        assert self.process.pid
        os.kill(self.process.pid, number)

    def end(self) -> None:
        self.process.kill()
        self.process.join()


class TinyServices:
    def __init__(self, stack: ExitStack, folder: Path, logs: Path) -> None:
        self._stack, self._folder, self._logs = stack, folder, logs
        saving = fork(_save_models, folder)
        saving.join()
        if saving.exitcode:
            raise RuntimeError("the models could not be saved")

    def proposer(self, name: str, model: str = DENSE) -> Service:
        return self._start(name, "proposer", str(self._folder / model / "draft"))

    def verifier(self, name: str, proposers: list[Service], *flags: str, model: str = DENSE) -> Service:
        # With tiny models speculation never pays, so it must be insisted on.
        drafting = ["--speculation-budget=fixed", "--num-speculative-tokens=3", "--speculative-width=1"]
        peers = [f"--proposer={each.address}" for each in proposers]
        target = str(self._folder / model / "target")
        return self._start(
            name, "verifier", target, f"--served-model-name={model}", *drafting, *peers, *flags
        )

    def _start(self, name: str, *arguments: str) -> Service:
        shared = ["--threads=1", "--kv-cache-memory-bytes=16M", "--drain-timeout=0.5"]
        ports = (self._stack.enter_context(reserved_port()) for _ in range(2))
        service = Service(name, [*arguments, *shared], self._logs / f"{name}.log", *ports)
        self._stack.callback(service.end)
        return service


@contextmanager
def tiny_services(logs: Path | None) -> Iterator[TinyServices]:
    with TemporaryDirectory() as folder, ExitStack() as stack:
        if logs:
            logs.mkdir(parents=True, exist_ok=True)
        yield TinyServices(stack, Path(folder), logs or Path(folder))


def fork(work: Callable[..., None], *arguments: Any) -> BaseProcess:
    process = _FORKS.Process(target=_until_orphaned, args=(work, *arguments), daemon=True)
    process.start()
    return process


def _until_orphaned(work: Callable[..., None], *arguments: Any) -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    work(*arguments)


def _serve(arguments: list[str], log: Path) -> None:
    from transformers.utils.logging import disable_progress_bar

    from paceline_cli.main import main

    disable_progress_bar()  # a killed process would leave its lock behind
    with log.open("a") as file:
        os.dup2(file.fileno(), 2)
    main(arguments)


def _save_models(folder: Path) -> None:
    from transformers.utils.logging import disable_progress_bar

    from tests.heads import cases
    from tests.hybrids import HYBRIDS
    from tests.tiny import save_tiny

    disable_progress_bar()
    save_tiny(folder / DENSE / "target")
    save_tiny(folder / DENSE / "draft", noise=0.01)
    hybrid = cases.build("mtp-qwen3.5", folder / HYBRID).target.rename(folder / HYBRID / "target")
    layers = json.loads((hybrid / "config.json").read_bytes())["text_config"]["layer_types"]
    save_tiny(folder / HYBRID / "draft", noise=0.01, **HYBRIDS["qwen3.5"] | {"layer_types": layers})
