"""Paceline beside llama.cpp, transformers and PACE: the same weights, prompts and cores, taking turns."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path

import click
from transformers import AutoTokenizer

from benchmarks import workloads
from benchmarks.peers import field, memory, report
from benchmarks.peers.entrant import CONTEXT, PLAIN, Answer, Entrant, Setting, peer
from benchmarks.peers.heats import AVX2_HEATS, HEATS, Pair
from benchmarks.peers.ours import SPECULATION, paceline
from benchmarks.peers.tuning import Tuned, tuned
from paceline_cli.commands.up import DEFAULT_DRAFT, DEFAULT_TARGET
from paceline_engine.host_limits import usable_cores
from paceline_engine.kernels import native

Lineup = dict[str, tuple[Entrant, tuple[Setting, ...]]]


async def take_turns(lineup: Lineup, prompts: list[list[int]], limit: int) -> report.Answers:
    """The order is reversed for every other prompt, so that a drift favours nobody."""
    for entrant, settings in lineup.values():
        await entrant.answer(prompts[0][:16], settings, 4)
        for pid in entrant.pids:
            memory.reset_peak(pid)  # while it loads, an engine may map its weights beside its own copy
    answers: dict[report.Run, list[Answer]] = defaultdict(list)
    ours = next(iter(lineup))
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
        if answers[ours, PLAIN][-1].tokens != answers[ours, SPECULATION][-1].tokens:
            raise click.ClickException("Paceline's output with speculation differs from its plain decoding")
    return answers


async def compare(
    forms: Mapping[str, Sequence[str]],
    peers: list[tuple[field.Contender, Tuned]],
    prompts: list[list[int]],
    limit: int,
    avx2: bool,
) -> tuple[report.Answers, dict[str, int]]:
    """The answers, and each entrant's peak memory."""
    async with AsyncExitStack() as stack:
        ours = await stack.enter_async_context(paceline(forms, DEFAULT_DRAFT, avx2))
        lineup: Lineup = {
            f"Paceline {form}": (entrant, (SPECULATION,) if place else (PLAIN, SPECULATION))
            for place, (form, entrant) in enumerate(ours.items())
        }
        for contender, best in peers:
            print(f"{contender.name}: {best.variant}")
            entrant = await stack.enter_async_context(peer(contender.variants[best.variant]))
            lineup[contender.name] = entrant, best.settings
        answers = await take_turns(lineup, prompts, limit)
        return answers, {name: sum(map(memory.peak_bytes, each.pids)) for name, (each, _) in lineup.items()}


def model_and_flags(form: str, target: str, folder: Path) -> list[str]:
    if form.startswith("Q"):
        from benchmarks.peers.gguf_files import gguf_file

        return [str(gguf_file(target, form, folder))]
    return [target] if form == "bf16" else [target, f"--quantization={form}"]


def can_run(pair: Pair) -> bool:
    if pair.peer == "PACE" and not (field.PACE_FOLDER.exists() and "avx512_bf16" in native.variants()):
        print("PACE is left out: it is not installed, or this processor lacks AVX-512 BF16.")
        return False
    return True


@click.command(help=__doc__)
@workloads.options(per_task=2)
@click.option(
    "--bits", type=click.Choice(list(HEATS)), multiple=True, default=list(HEATS), help="The heats to run."
)
@click.option("--target", default=DEFAULT_TARGET, show_default=True, help="One of the SmolLM2 family.")
@click.option(
    "--folder",
    type=click.Path(file_okay=False, path_type=Path),
    default=".tools/peers",
    show_default=True,
    help="Keeps the GGUF files, and the peers' tuned settings. Delete its JSON files to tune again.",
)
@click.option("--avx2", is_flag=True, help="Run only against llama.cpp's Q4_K_M, with both held to AVX2.")
def main(workload: workloads.Workload, bits: tuple[str, ...], target: str, folder: Path, avx2: bool) -> None:
    if avx2 and not field.LLAMA_AVX2_FOLDER.exists():
        raise click.UsageError("--avx2 needs a build of llama.cpp for it: run `make benchmark-avx2`")
    tokenizer = AutoTokenizer.from_pretrained(target)

    def encode(prompts: dict[str, list[str]]) -> list[list[int]]:
        chats = [[{"role": "user", "content": prompt}] for _, prompt in workloads.in_turns(prompts)]
        encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        if (longest := max(map(len, encoded))) + workload.max_tokens > CONTEXT:
            raise click.ClickException(f"a prompt of {longest} tokens and its answer do not fit in {CONTEXT}")
        return encoded

    tuning, prompts = encode(workload.for_tuning), encode(workload.prompts)
    folder /= Path(target).name
    for heat, entries in (AVX2_HEATS if avx2 else {each: HEATS[each] for each in bits}).items():
        pairs = list(filter(can_run, entries))
        contenders = (
            field.contender(name, target, DEFAULT_DRAFT, tokenizer.eos_token_id, usable_cores(), folder, avx2)
            for name in dict.fromkeys(pair.peer for pair in pairs)
        )
        peers = [(each, asyncio.run(tuned(each, tuning, folder))) for each in contenders]
        forms = {pair.form: model_and_flags(pair.form, target, folder) for pair in pairs}
        answers, peaks = asyncio.run(compare(forms, peers, prompts, workload.max_tokens, avx2))
        print(f"{heat} bits: medians of {len(prompts)} prompts, with quartiles in brackets.")
        ours = pairs[0].ours
        report.print_speeds(answers, peaks, ours)
        report.print_ratios(answers, [Pair(pairs[0].form, ours, at_best=False), *pairs])
        report.print_tasks(answers, [task for task, _ in workloads.in_turns(workload.prompts)], ours)


if __name__ == "__main__":
    main()
