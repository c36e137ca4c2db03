"""What --draft-history gains for agents that repeat themselves, and what it costs where nothing repeats.

Two verifiers, one with the flag, take the same requests in turns. The history starts empty.
"""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

import click

from benchmarks import workloads
from benchmarks.agents import AGENTS
from benchmarks.processes import services
from benchmarks.tables import header, row
from paceline.v1 import generation_pb2 as pb
from paceline_cli.bench.prompts import PROMPTS
from paceline_cli.client.timing import Timing, time_request
from paceline_cli.commands.up import DEFAULT_DRAFT, DEFAULT_TARGET
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation.history.store import Exchange, Store

_MODES = {"defaults": (), "history": ("--draft-history",)}
_UNRELATED = "Nothing repeats"


@dataclass(frozen=True)
class Turn:
    workload: str
    prompt: str
    system: str = ""
    first: bool = False  # of its agent, so that the history has nothing like it


@dataclass(frozen=True)
class Result:
    turn: Turn
    timings: dict[str, Timing]  # by mode
    # The verifier indexes between requests, where no client sees it, so the same work is timed here.
    indexing_seconds: float

    def decode_seconds(self, mode: str) -> float:
        timing, indexing = self.timings[mode], self.indexing_seconds if mode == "history" else 0.0
        return timing.total_seconds - timing.first_token_seconds + indexing


async def _take(stub: Any, turn: Turn, modes: list[str], max_tokens: int, store: Store) -> Result:
    timings = {}
    for mode in modes:
        # The salt keeps the proposer from reusing what it read for the other mode.
        request = workloads.request(mode, turn.prompt, max_tokens=max_tokens, salt=mode)
        if turn.system:
            request.chat.messages.insert(0, pb.ChatMessage(role="system", content=turn.system))
        timings[mode] = await time_request(stub, request)
    answer = timings["history"].token_ids
    if answer != timings["defaults"].token_ids:
        raise click.ClickException(f"history changed the answer to {turn.prompt!r}")
    prompt = tuple((await stub.Tokenize(pb.TokenizeRequest(model="history", chat=request.chat))).token_ids)
    start = time.perf_counter()
    store.add(Exchange("", b"", prompt, answer))
    return Result(turn, timings, time.perf_counter() - start)


async def measure(target: str, draft: str, turns: list[Turn], max_tokens: int) -> list[Result]:
    results, store = [], Store(VerifierSettings(model=target).draft_history_tokens)
    async with services() as fleet:
        proposers = [fleet.start("proposer", draft)] if draft else []
        stub = await fleet.gateway(
            [fleet.verifier(mode, target, proposers, *flags) for mode, flags in _MODES.items()]
        )
        for mode in _MODES:
            await time_request(stub, workloads.request(mode, "Count to 20.", max_tokens=24, salt="warm-up"))
        for number, turn in enumerate(turns):
            modes = list(_MODES)[:: -1 if number % 2 else 1]
            results.append(result := await _take(stub, turn, modes, max_tokens, store))
            seconds = ", ".join(f"{mode} {result.decode_seconds(mode):.2f} s" for mode in _MODES)
            tokens = len(result.timings["history"].token_ids)
            click.echo(f"[{number + 1}/{len(turns)}] {turn.workload}, {tokens} tokens; {seconds}", err=True)
    return results


def _report(name: str, results: list[Result]) -> None:
    def tokens_per_step(mode: str) -> float:
        """Steps without a draft count too."""
        timings = [each.timings[mode] for each in results]
        tokens = sum(len(each.token_ids) - 1 for each in timings)
        return tokens / max(1, tokens - sum(each.accepted_tokens for each in timings))

    if results:
        decode = {mode: sum(each.decode_seconds(mode) for each in results) for mode in _MODES}
        whole = {mode: sum(each.timings[mode].total_seconds for each in results) for mode in _MODES}
        indexing = sum(each.indexing_seconds for each in results)
        row(
            name,
            len(results),
            f"{decode['defaults'] / decode['history']:.3f}",
            f"{whole['defaults'] / (whole['history'] + indexing):.3f}",
            " / ".join(f"{tokens_per_step(mode):.2f}" for mode in _MODES),
            " / ".join(str(sum(each.timings[mode].drafted_tokens for each in results)) for mode in _MODES),
            f"{1000 * indexing / len(results):.1f}",
        )


@click.command(help=__doc__)
@click.option("--target", default=DEFAULT_TARGET, show_default=True)
@click.option("--draft", default=DEFAULT_DRAFT, show_default=True, help="Empty for none.")
@click.option("--per-agent", type=click.IntRange(0, 24), default=7, show_default=True, help="Requests.")
@click.option(
    "--unrelated",
    type=click.IntRange(0, len(PROMPTS)),
    default=len(PROMPTS),
    show_default=True,
    help="Requests that have nothing in common.",
)
@click.option("--max-tokens", type=click.IntRange(2), default=96, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True, help="Chooses the agents' tasks.")
def main(target: str, draft: str, per_agent: int, unrelated: int, max_tokens: int, seed: int) -> None:
    tasks = {name: agent.tasks(per_agent, seed) for name, agent in AGENTS.items()}
    turns = [
        Turn(name, task, AGENTS[name].system, task == tasks[name][0])
        for name, task in workloads.in_turns(tasks)
    ]
    # These come last, when the history has the most text to mislead with.
    turns += [Turn(_UNRELATED, prompt) for prompt in list(PROMPTS.values())[:unrelated]]
    results = asyncio.run(measure(target, draft, turns, max_tokens))

    print("Speed with history against the defaults, indexing included. Pairs are without / with history.")
    header("Workload", "Requests", "Decode", "End to end", "Tokens a step", "Drafted", "Indexing, ms each")
    agents = [each for each in results if each.turn.workload in AGENTS]
    for name in AGENTS:
        _report(name, [each for each in agents if each.turn.workload == name])
    _report("All agents", agents)
    _report("All agents, without each one's first request", [each for each in agents if not each.turn.first])
    _report(_UNRELATED, [each for each in results if each.turn.workload == _UNRELATED])


if __name__ == "__main__":
    main()
