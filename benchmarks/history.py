"""What --draft-history gains for agents that repeat themselves, and what it costs where nothing repeats.

Two verifiers, one with the flag, take the same requests in turns. No request equals an earlier one.
"""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from benchmarks import workloads
from benchmarks.agents import AGENTS
from benchmarks.processes import services
from benchmarks.tables import header, row, spread
from paceline.v1 import generation_pb2 as pb
from paceline_cli.client.timing import Timing, time_request
from paceline_cli.commands.up import DEFAULT_DRAFT, DEFAULT_TARGET
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation.history.store import Exchange, Store

_MODES = {"defaults": (), "history": ("--draft-history",)}
_UNRELATED, _SHORT_TASKS = "Nothing repeats", ("conversation", "qa")


@dataclass(frozen=True)
class Turn:
    workload: str
    prompt: str
    system: str = ""

    def request(self, mode: str, max_tokens: int) -> pb.GenerateStreamRequest:
        # Salts keep the proposer from reusing what it read for the other mode, and unrelated requests from
        # gaining by the agents' stock phrases, which would hide the cost.
        salt = f"{mode} {self.workload == _UNRELATED}"
        request = workloads.request(mode, self.prompt, max_tokens=max_tokens, salt=salt)
        if self.system:
            request.chat.messages.insert(0, pb.ChatMessage(role="system", content=self.system))
        return request


@dataclass(frozen=True)
class Result:
    turn: Turn
    timings: dict[str, Timing]  # by mode
    # The verifier indexes between requests, where no client sees it, so the same work is timed here.
    indexing_seconds: float

    def decode_seconds(self, mode: str) -> float:
        timing, indexing = self.timings[mode], self.indexing_seconds if mode == "history" else 0.0
        return timing.total_seconds - timing.first_token_seconds + indexing


async def _fill(stub: Any, earlier: list[Turn], max_tokens: int) -> None:
    """Both verifiers answer them, because each learns costs and acceptance from its traffic."""
    for mode in _MODES:
        await time_request(stub, Turn("", "Count to 20.").request(mode, 16))
        for turn in earlier[: len(AGENTS)]:
            await time_request(stub, Turn("", "Hello", turn.system).request(mode, 1))
        click.echo(f"Answering {len(earlier)} earlier requests together", err=True)
        await asyncio.gather(*(time_request(stub, turn.request(mode, max_tokens)) for turn in earlier))


async def _take(stub: Any, turn: Turn, modes: list[str], max_tokens: int, store: Store) -> Result:
    timings = {mode: await time_request(stub, turn.request(mode, max_tokens)) for mode in modes}
    answer = timings["history"].token_ids
    if answer != timings["defaults"].token_ids:
        raise click.ClickException(f"history changed the answer to {turn.prompt!r}")
    chat = turn.request("history", max_tokens).chat
    prompt = tuple((await stub.Tokenize(pb.TokenizeRequest(model="history", chat=chat))).token_ids)
    start = time.perf_counter()
    store.add(Exchange("", b"", prompt, answer))
    return Result(turn, timings, time.perf_counter() - start)


async def measure(
    target: str, draft: str, earlier: list[Turn], turns: list[Turn], max_tokens: int
) -> list[Result]:
    results, store = [], Store(VerifierSettings(model=target).draft_history_tokens)
    async with services() as fleet:
        proposers = [fleet.start("proposer", draft)] if draft else []
        stub = await fleet.gateway(
            [fleet.verifier(mode, target, proposers, *flags) for mode, flags in _MODES.items()]
        )
        await _fill(stub, earlier, max_tokens)
        for number, turn in enumerate(turns):
            modes = list(_MODES)[:: -1 if number % 2 else 1]
            limit = max(2, max_tokens // 2) if turn.workload == _UNRELATED else max_tokens
            results.append(result := await _take(stub, turn, modes, limit, store))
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
            spread(
                [each.decode_seconds("defaults") / each.decode_seconds("history") for each in results], ".2f"
            ),
            f"{whole['defaults'] / (whole['history'] + indexing):.3f}",
            " / ".join(f"{tokens_per_step(mode):.2f}" for mode in _MODES),
            " / ".join(str(sum(each.timings[mode].drafted_tokens for each in results)) for mode in _MODES),
            f"{1000 * indexing / len(results):.1f}",
        )


@click.command(help=__doc__)
@click.option("--target", default=DEFAULT_TARGET, show_default=True)
@click.option("--draft", default=DEFAULT_DRAFT, show_default=True, help="Empty for none.")
@click.option(
    "--earlier",
    type=click.IntRange(0),
    default=6,
    show_default=True,
    help="Untimed requests of each agent, which fill the history.",
)
@click.option("--per-agent", type=click.IntRange(0), default=3, show_default=True, help="Timed requests.")
@click.option(
    "--unrelated",
    type=click.IntRange(0),
    default=6,
    show_default=True,
    help="At most this many requests that have nothing in common.",
)
@click.option(
    "--questions",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Spec-Bench's question.jsonl, for the unrelated requests. Without it there are six built-in ones.",
)
@click.option(
    "--max-tokens",
    type=click.IntRange(2),
    default=96,
    show_default=True,
    help="Half as many for unrelated requests.",
)
@click.option("--seed", type=int, default=0, show_default=True, help="Chooses the agents' tasks.")
def main(
    target: str,
    draft: str,
    earlier: int,
    per_agent: int,
    unrelated: int,
    questions: Path | None,
    max_tokens: int,
    seed: int,
) -> None:
    tasks = {name: agent.tasks(earlier + per_agent, seed) for name, agent in AGENTS.items()}
    turns = [Turn(name, task, AGENTS[name].system) for name, task in workloads.in_turns(tasks)]
    untimed, turns = turns[: earlier * len(AGENTS)], turns[earlier * len(AGENTS) :]
    others = workloads.in_turns(workloads.tasks(questions, max(1, unrelated), 0, _SHORT_TASKS))
    turns += [Turn(_UNRELATED, prompt) for _, prompt in others[:unrelated]]
    results = asyncio.run(measure(target, draft, untimed, turns, max_tokens))

    print("Speed with history against the defaults, indexing included. Pairs are without / with history.")
    header(
        "Workload",
        "Requests",
        "Decode",
        "By request",
        "End to end",
        "Tokens a step",
        "Drafted",
        "Indexing, ms each",
    )
    agents = [each for each in results if each.turn.workload in AGENTS]
    for name in AGENTS:
        _report(name, [each for each in agents if each.turn.workload == name])
    _report("All agents", agents)
    _report(_UNRELATED, [each for each in results if each.turn.workload == _UNRELATED])


if __name__ == "__main__":
    main()
