"""Paceline beside transformers and llama.cpp: the same weights, prompts and cores, taking turns."""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path

import click
from transformers import AutoTokenizer

from benchmarks import workloads
from benchmarks.peers import field, memory, report
from benchmarks.peers.entrant import CONTEXT, PLAIN, Answer, Entrant, Setting, peer
from benchmarks.peers.ours import SPECULATION, paceline
from benchmarks.peers.tuning import Tuned, tuned
from paceline_cli.commands.up import DEFAULT_DRAFT, DEFAULT_TARGET
from paceline_engine.host_limits import usable_cores

_OUR_FORMS = {"bf16": (PLAIN, SPECULATION), "int8": (SPECULATION,), "int4": (SPECULATION,)}

Lineup = dict[str, tuple[Entrant, tuple[Setting, ...]]]


async def take_turns(lineup: Lineup, prompts: list[list[int]], limit: int) -> report.Answers:
    """The order is reversed for every other prompt, so that a drift favours nobody."""
    for entrant, settings in lineup.values():
        await entrant.answer(prompts[0][:16], settings, 4)
        for pid in entrant.pids:
            memory.reset_peak(pid)  # while it loads, an engine may map its weights beside its own copy
    answers: dict[report.Run, list[Answer]] = defaultdict(list)
    for turn, prompt in enumerate(prompts):
        direction = -1 if turn % 2 else 1
        for name in list(lineup)[::direction]:
            entrant, settings = lineup[name][0], lineup[name][1][::direction]
            for setting, answer in zip(settings, await entrant.answer(prompt, settings, limit), strict=True):
                answers[name, setting].append(answer)
                click.echo(
                    f"[{turn + 1}/{len(prompts)}] {name}, {setting}: "
                    f"{len(prompt)} tokens in {answer.first_seconds:.1f} s, "
                    f"then {len(answer.tokens)} at {answer.decode_speed or 0:.1f}/s",
                    err=True,
                )
        if answers[report.OURS, PLAIN][-1].tokens != answers[report.OURS, SPECULATION][-1].tokens:
            raise click.ClickException("Paceline's output with speculation differs from its plain decoding")
    return answers


async def compare(
    target: str, peers: list[tuple[field.Contender, Tuned]], prompts: list[list[int]], limit: int
) -> tuple[report.Answers, dict[str, int]]:
    """The answers, and each entrant's peak memory."""
    async with AsyncExitStack() as stack:
        ours = await stack.enter_async_context(paceline(target, DEFAULT_DRAFT, list(_OUR_FORMS)))
        lineup: Lineup = {f"Paceline {form}": (ours[form], settings) for form, settings in _OUR_FORMS.items()}
        for contender, best in peers:
            print(f"{contender.name}: {best.variant}")
            entrant = await stack.enter_async_context(peer(contender.variants[best.variant]))
            lineup[contender.name] = entrant, best.settings
        answers = await take_turns(lineup, prompts, limit)
        return answers, {name: sum(map(memory.peak_bytes, each.pids)) for name, (each, _) in lineup.items()}


@click.command(help=__doc__)
@workloads.options(per_task=2)
@click.option("--target", default=DEFAULT_TARGET, show_default=True, help="One of the SmolLM2 family.")
@click.option(
    "--folder",
    type=click.Path(file_okay=False, path_type=Path),
    default=".tools/peers",
    show_default=True,
    help="Keeps the GGUF files, and the peers' tuned settings. Delete its JSON files to tune again.",
)
def main(workload: workloads.Workload, target: str, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(target)

    def encode(prompts: dict[str, list[str]]) -> list[list[int]]:
        chats = [[{"role": "user", "content": prompt}] for _, prompt in workloads.in_turns(prompts)]
        encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        if (longest := max(map(len, encoded))) + workload.max_tokens > CONTEXT:
            raise click.ClickException(f"a prompt of {longest} tokens and its answer do not fit in {CONTEXT}")
        return encoded

    tuning, prompts = encode(workload.for_tuning), encode(workload.prompts)
    folder /= Path(target).name
    contenders = field.contenders(target, DEFAULT_DRAFT, tokenizer.eos_token_id, usable_cores(), folder)
    peers = [(each, asyncio.run(tuned(each, tuning, folder))) for each in contenders]
    answers, peaks = asyncio.run(compare(target, peers, prompts, workload.max_tokens))
    print(f"Medians of {len(prompts)} prompts, with quartiles in brackets.")
    report.print_speeds(answers, peaks)
    report.print_ratios(answers)
    report.print_tasks(answers, [task for task, _ in workloads.in_turns(workload.prompts)])


if __name__ == "__main__":
    main()
