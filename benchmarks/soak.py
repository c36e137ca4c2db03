"""Steady load on two models, while their verifiers and proposers are killed, frozen and drained.

One model is dense, and the other is a hybrid with an MTP head. Each has two verifiers, of which one always
works, and two proposers. The first of each pair is only ever frozen, so that its memory can be followed to
the end. Exits with 1 if a request fails or differs, or if memory or pages leak.
"""

import asyncio
import random
import signal
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
import httpx2
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import traffic
from benchmarks.forked import HYBRID, MODELS, Service, tiny_services
from benchmarks.processes import services
from benchmarks.tables import header, row
from paceline import AsyncClient, PacelineError
from paceline.v1 import generation_pb2 as pb

_JOBS = 280
_PAUSE_SECONDS = 2, 4
_FREEZE_SECONDS = 1, 8  # around the gateways' timeout of 5 s
_GROWTH_ALLOWED = 0.05
_PATIENCE = 300


class Soak:
    def __init__(self, gateways: list[traffic.Gateway], seed: int) -> None:
        self._gateways = gateways
        self._dice = random.Random(seed)
        self._jobs = traffic.jobs(_JOBS, MODELS)
        self._expected: list[Any] = []
        self.running = True
        self.outcomes: Counter[str] = Counter()
        self.tokens = 0
        self.pauses: list[float] = []  # each stream's longest
        self.faults: Counter[str] = Counter()
        self.memory: dict[str, list[int]] = defaultdict(list)

    async def learn_answers(self) -> None:
        """Undisturbed, and without drafts."""
        runs = (job.run(self._gateways[0], lambda: None, speculation=False) for job in self._jobs)
        self._expected = await asyncio.gather(*runs)

    async def client(self, number: int) -> None:
        while self.running:
            index, times = self._dice.randrange(_JOBS), [time.monotonic()]
            job, gateway = self._jobs[index], self._gateways[number % len(self._gateways)]
            try:
                async with asyncio.timeout(_PATIENCE):
                    answer = await job.run(gateway, lambda times=times: times.append(time.monotonic()))
            except (PacelineError, RuntimeError, httpx2.HTTPError, TimeoutError) as error:
                self.outcomes["failed"] += 1
                click.echo(f"{job.way} {job.options} failed: {error!r}", err=True)
                await asyncio.sleep(1)
                continue
            self.outcomes["equal" if answer == self._expected[index] else "different"] += 1
            self.tokens += answer[1][1]
            if job.way.endswith("stream"):
                self.pauses.append(max(later - earlier for earlier, later in pairwise(times)))

    async def disturb(self, pair: list[Service], whole: Callable[[], Awaitable[bool]]) -> None:
        while True:
            await until(whole)
            await asyncio.sleep(self._dice.uniform(*_PAUSE_SECONDS))
            if not self.running:
                return
            fault = self._dice.choice(["killed", "frozen", "drained"])
            victim = self._dice.choice(pair) if fault == "frozen" else pair[1]
            self.faults[f"{victim.name.split('-')[1]} {fault}"] += 1
            if fault == "frozen":
                victim.send(signal.SIGSTOP)
                await asyncio.sleep(self._dice.uniform(*_FREEZE_SECONDS))
                victim.send(signal.SIGCONT)
                continue
            victim.send(signal.SIGKILL if fault == "killed" else signal.SIGTERM)
            await asyncio.to_thread(victim.process.join)
            if fault == "drained" and victim.process.exitcode:
                raise RuntimeError(f"{victim.name} ended its drain with status {victim.process.exitcode}")
            victim.start()

    async def watch_memory(self, processes: dict[str, psutil.Process]) -> None:
        while self.running:
            for name, process in processes.items():
                self.memory[name].append(process.memory_info().rss)
            await asyncio.sleep(1)

    async def fleet(self) -> list[pb.VerifierStatus]:
        """Each verifier as each gateway sees it. Empty if a gateway does not answer."""
        with suppress(PacelineError):
            return [each for gateway in self._gateways for each in (await gateway.grpc.status()).verifiers]
        return []

    async def verifiers_ready(self) -> bool:
        return sum(each.ready for each in await self.fleet()) == 2 * len(MODELS) * len(self._gateways)

    async def proposers_ready(self) -> bool:
        links = [link for each in await self.fleet() for link in each.proposers]
        return bool(links) and all(link.state == pb.PROPOSER_STATE_READY for link in links)


async def until(condition: Callable[[], Awaitable[bool]]) -> None:
    async with asyncio.timeout(_PATIENCE):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.25)


async def total(ports: list[int], *names: str, **labels: str) -> float:
    async with httpx2.AsyncClient(trust_env=False) as http:
        pages = [(await http.get(f"http://127.0.0.1:{port}/metrics")).text for port in ports]
    families = (family for page in pages for family in text_string_to_metric_families(page))
    samples = (each for family in families for each in family.samples if each.name in names)
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


async def measure(seconds: float, clients: int, seed: int, logs: Path | None) -> bool:
    async with AsyncExitStack() as stack:
        tiny = stack.enter_context(tiny_services(logs))
        proposers, verifiers = {}, {}
        for model in MODELS:
            proposers[model] = [tiny.proposer(f"{model}-proposer-{number}", model) for number in (1, 2)]
            verifiers[model] = [
                tiny.verifier(f"{model}-verifier-{number}", proposers[model], model=model)
                for number in (1, 2)
            ]
        firsts = [pair[0] for pair in (*verifiers.values(), *proposers.values())]
        followed = {each.name: psutil.Process(each.process.pid) for each in firsts}
        fronts, gateways = await stack.enter_async_context(services()), []
        metrics_ports = [fronts.new_port(), fronts.new_port()]
        for number, metrics in enumerate(metrics_ports, 1):
            port = fronts.new_port()
            peers = (f"--verifier={each.address}" for pair in verifiers.values() for each in pair)
            address = fronts.start("gateway", f"--port={port}", f"--metrics-port={metrics}", *peers)
            followed[f"gateway-{number}"] = psutil.Process(fronts.newest_pid)
            limits = httpx2.Limits(max_connections=None)
            http = httpx2.AsyncClient(
                base_url=f"http://127.0.0.1:{port}", timeout=None, limits=limits, trust_env=False
            )
            grpc = AsyncClient(address)
            gateways.append(
                traffic.Gateway(await stack.enter_async_context(grpc), await stack.enter_async_context(http))
            )

        soak = Soak(gateways, seed)
        await until(soak.verifiers_ready)
        await until(soak.proposers_ready)
        await soak.learn_answers()
        async with asyncio.TaskGroup() as group:
            for number in range(clients):
                group.create_task(soak.client(number))
            for model in MODELS:
                group.create_task(soak.disturb(verifiers[model], soak.verifiers_ready))
                group.create_task(soak.disturb(proposers[model], soak.proposers_ready))
            group.create_task(soak.watch_memory(followed))
            await asyncio.sleep(seconds)
            soak.running = False

        await asyncio.sleep(2)
        fleet, pools = await soak.fleet(), [each.metrics_port for pair in proposers.values() for each in pair]
        held = sum(each.kv_pages_used + each.running_requests + each.waiting_requests for each in fleet)
        held += await total(pools, "paceline_proposer_sessions", "paceline_proposer_kv_cache_usage_perc")
        held += await total(metrics_ports, "paceline_gateway_open_requests")
        counts = {
            "Answers resumed": await total(metrics_ports, "paceline_gateway_resumes_total"),
            "Requests suspected": await total(metrics_ports, "paceline_gateway_suspected_requests_total"),
            "Pages, sessions and requests held at the end": held,
        }
        accepted = "paceline_spec_decode_source_accepted_tokens_total"
        for first, _ in verifiers.values():
            counts[f"Draft tokens accepted by {first.name}"] = await total([first.metrics_port], accepted)
        counts["Of those, the MTP head's"] = await total(
            [verifiers[HYBRID][0].metrics_port], accepted, source="mtp"
        )
    return report(soak, ", ".join(sorted({each.backend for each in fleet})), counts) and not held


def report(soak: Soak, backend: str, counts: dict[str, float]) -> bool:
    header("Measure", "Result")
    row("Backend", backend)
    row("Faults", ", ".join(f"{name} {count}" for name, count in sorted(soak.faults.items())))
    row("Requests", ", ".join(f"{soak.outcomes[name]:,} {name}" for name in ("equal", "different", "failed")))
    row("Tokens", f"{soak.tokens:,}")
    for name, count in counts.items():
        row(name, f"{count:,.0f}")
    median, tail = statistics.median(soak.pauses), statistics.quantiles(soak.pauses, n=100)[-1]
    row(
        "A stream's longest pause: median, p99, most",
        f"{median:.2f} s, {tail:.1f} s, {max(soak.pauses):.1f} s",
    )

    header("Resident memory by fifth of the run, MB", *"12345")
    flat = True
    for name, samples in soak.memory.items():
        size = len(samples) // 5
        fifths = [statistics.median(samples[each * size : (each + 1) * size]) for each in range(5)]
        row(name, *(f"{each / 1e6:.1f}" for each in fifths))
        flat &= fifths[-1] <= fifths[1] * (1 + _GROWTH_ALLOWED)  # the first fills the pools and caches
    return flat and soak.outcomes.keys() == {"equal"}


@click.command(help=__doc__)
@click.option("--seconds", type=click.IntRange(10, 3600), default=600, show_default=True)
@click.option("--clients", type=click.IntRange(1, 256), default=64, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--logs", type=click.Path(path_type=Path), help="Keep the verifiers' and proposers' logs here.")
def main(seconds: int, clients: int, seed: int, logs: Path | None) -> None:
    raise SystemExit(0 if asyncio.run(measure(seconds, clients, seed, logs)) else 1)


if __name__ == "__main__":
    main()
