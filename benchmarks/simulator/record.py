"""Records traces for the simulator: each prompt's answer, greedy and sampled, and the drafts' guesses."""

from pathlib import Path

import click

from benchmarks import workloads
from benchmarks.simulator.traces import BUILT_IN, Guesses, Trace, write_traces
from paceline_cli.commands.up import DEFAULT_DRAFT, DEFAULT_TARGET
from paceline_engine.batch import Span
from paceline_engine.cache.pages import PageAllocator, PageTable, pages_for
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.loader import load_runner
from paceline_engine.runner import Runner
from paceline_engine.sampling.sampler import Sampling, top_tokens
from paceline_engine.settings import EngineSettings

DRAFTS = {"small": DEFAULT_DRAFT, "large": "HuggingFaceTB/SmolLM2-360M-Instruct"}
_TEMPERATURES = (0.0, 0.7)
_WINDOWS = (256, 96, 32)  # the ends of a prompt that the small draft is also tried on
_GUESSES = 4
_LONG = f"{workloads.long_text(600)}\n\nDescribe what these log entries are about, in a few paragraphs."


def answers(
    target: Runner, requests: list[tuple[list[int], Sampling]], end: int, most: int
) -> list[list[int]]:
    """Prefills each prompt alone, through the prefix cache, and then decodes all as one batch."""
    allocator = PageAllocator(target.pool.pages)
    texts, tables = [list(prompt) for prompt, _ in requests], [PageTable(allocator) for _ in requests]

    def step(indices: list[int]) -> None:
        spans = [Span(texts[at][tables[at].cached :], tables[at].cached, tables[at].pages) for at in indices]
        for at, logits in zip(indices, target.run(spans).host_logits(), strict=True):
            tables[at].fill(texts[at], len(texts[at]))
            texts[at].append(top_tokens(logits[0], requests[at][1], len(texts[at]))[0][0])

    for at, (text, table) in enumerate(zip(texts, tables, strict=True)):
        table.reuse(text)
        if not table.reserve(len(text) + most):
            raise click.ClickException("the KV cache cannot hold all the prompts at once; record fewer")
        step([at])
    for _ in range(most - 1):
        if unfinished := [at for at, text in enumerate(texts) if text[-1] != end]:
            step(unfinished)
    return [text[len(prompt) :] for text, (prompt, _) in zip(texts, requests, strict=True)]


def guesses(draft: Runner, prompt: list[int], read: int, answer: list[int], how: Sampling) -> Guesses:
    tokens = prompt[-read:] + answer[:-1]
    (logits,) = draft.run([Span(tokens, 0, range(pages_for(len(tokens))), outputs=len(answer))]).host_logits()
    best = (top_tokens(row, how, position, _GUESSES) for position, row in enumerate(logits, len(prompt)))
    return [[(token, round(probability, 3)) for token, probability in each] for each in best]


@click.command(help=__doc__)
@workloads.options(per_task=2)
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), default=BUILT_IN)
def main(workload: workloads.Workload, output: Path) -> None:
    settings = EngineSettings(device="cpu")
    checkpoint = Checkpoint(DEFAULT_TARGET, settings)
    tokenizer, tasks, requests = checkpoint.tokenizer, [], []
    for task, text in workloads.in_turns(workload.prompts | {"editing": workloads.EDITS, "long": [_LONG]}):
        chat = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        for temperature in _TEMPERATURES:
            tasks.append(task)
            requests.append((prompt, Sampling(temperature, key=len(requests))))
    written = answers(
        load_runner(checkpoint, settings), requests, tokenizer.eos_token_id, workload.max_tokens
    )
    traces = [
        Trace(task, how.temperature, prompt, answer, {})
        for task, (prompt, how), answer in zip(tasks, requests, written, strict=True)
    ]
    for name, model in DRAFTS.items():
        draft = load_runner(Checkpoint(model, settings), settings, draft=True)
        for trace, (prompt, how) in zip(traces, requests, strict=True):
            reads = [len(prompt), *(each for each in _WINDOWS if each < len(prompt) and name == "small")]
            trace.guesses[name] = [(read, guesses(draft, prompt, read, trace.answer, how)) for read in reads]
    write_traces(output, traces)


if __name__ == "__main__":
    main()
