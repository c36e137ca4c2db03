"""What to change when a benchmark shows that speculation does not pay. Every function here is pure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from paceline.v1 import generation_pb2 as pb
from paceline_cli.bench.comparison import Comparison
from paceline_cli.client.sources import head_name

_PAYS = 1.2  # the least decode speed-up that needs no advice; runs differ by about a tenth
_SHORT_ANSWER = 16  # tokens
# Of the target's step: a draft's step that is too long, and a proposer's delay that is.
_COSTLY_STEP, _LONG_DELAY = 0.3, 0.5
_POOR_TOKENS_A_ROUND = 1.5
_ENOUGH_ROUNDS = 10  # to judge a draft's acceptance
_MANY_MISSES = 0.1  # missed deadlines for each round
_ROWS_TO_GAIN = 4  # that a request needs in a step: its own token and three guesses


@dataclass(frozen=True)
class Advice:
    cause: str  # a fixed name, for scripts
    text: str


def advise(
    result: Comparison,
    before: Sequence[pb.VerifierStatus],
    after: Sequence[pb.VerifierStatus],
    *,
    prompts: int,
    concurrency: int,
    temperature: float,
) -> list[Advice]:
    """Empty if speculation pays. `before` and `after` are the model's ready verifiers, around the run."""
    if (result.decode_speedup or 0) >= _PAYS:
        return []
    tokens = result.off.completion_tokens / prompts
    short = Advice(
        "short_answers",
        f"The answers are too short for drafts to help (mean length in tokens: {tokens:.0f}). "
        "Raise --max-tokens, or use prompts with longer answers.",
    )
    if result.decode_speedup is None:
        return [short]

    found = [short] if tokens < _SHORT_ANSWER else []
    earlier = {each.address: each.speculation for each in before}
    for verifier in after:
        found += _proposers(verifier)
        if verifier.HasField("speculation"):
            found += _target(verifier.speculation.cheap_rows, -(-concurrency // len(after)))
            start = earlier.get(verifier.address, pb.SpeculationStatus())
            found += [*_drafts(start, verifier), *_head(start, verifier)]
    if temperature > 0 and (result.on.tokens_per_round or 0) < 2 and result.on.acceptance_rate is not None:
        text = (
            f"Tokens sampled at temperature {temperature:g} are harder to guess. Compare with "
            "--temperature 0, and lower the temperature if your application allows."
        )
        found.append(Advice("temperature", text))
    # Replicas mostly share their faults, so each cause is given once.
    return list({each.cause: each for each in found}.values()) or [_unexplained(result)]


def _proposers(verifier: pb.VerifierStatus) -> Iterator[Advice]:
    if not (verifier.proposers or head_name(verifier)):
        history = (
            "This run says nothing of --draft-history, as each request had a cache salt of its own; "
            "`paceline status` shows what it gains on real traffic."
            if "history" in verifier.speculation.available_sources
            else "For requests that resemble earlier ones, try --draft-history, and judge it by "
            "`paceline status` after real traffic."
        )
        yield Advice(
            "no_draft",
            "There is no draft model or head, and the other sources help only where text repeats. Add a head "
            "that was trained for the target (EAGLE-3, DFlash or an assistant) or a small model of its "
            "family with `paceline up MODEL --draft DRAFT`, or a model of another family with "
            f"--translate-drafts as well. If the target has an MTP head, leave out --no-mtp. {history}",
        )
    for proposer in verifier.proposers:
        if proposer.state == pb.PROPOSER_STATE_REFUSED:
            yield Advice(
                "proposer_refused",
                f"The proposer {proposer.address} was refused, and `paceline status` says why. Give it a "
                "draft that passes `paceline check`; one with another tokenizer needs --translate-drafts.",
            )
        elif proposer.state != pb.PROPOSER_STATE_READY:
            yield Advice(
                "proposer_unreachable",
                f"The proposer {proposer.address} does not answer. Start it, wait until it has loaded, or "
                "correct the verifier's --proposer.",
            )


def _drafts(before: pb.SpeculationStatus, verifier: pb.VerifierStatus) -> Iterator[Advice]:
    """About the draft models that are on offer now. The status also remembers those that have gone."""
    earlier, after = {each.name: each for each in before.sources}, verifier.speculation
    ready = [each for each in verifier.proposers if each.state == pb.PROPOSER_STATE_READY]
    for draft in after.sources:
        if not any(draft.name in proposer.drafts for proposer in ready):
            continue
        target = f"the target's step takes {_milliseconds(after.step_seconds)}"
        if draft.step_seconds >= _COSTLY_STEP * after.step_seconds:
            yield Advice(
                "costly_draft",
                f"The draft {draft.name} costs too much: its step takes {_milliseconds(draft.step_seconds)}, "
                f"and {target}. Choose a smaller draft or a trained head (`paceline check` compares sizes), "
                "give its proposer cores or a GPU of its own, or serve without it.",
            )
        if draft.delay_seconds >= _LONG_DELAY * after.step_seconds:
            yield Advice(
                "slow_proposer",
                f"Network and queueing delay each reply of {draft.name} by "
                f"{_milliseconds(draft.delay_seconds)}, and {target}. Move its proposer closer to the "
                "verifier, or add a replica if it is busy.",
            )
        start = earlier.get(draft.name, pb.SourceStatus())
        missed = draft.missed_deadlines - start.missed_deadlines
        if missed > max(1, _MANY_MISSES * (draft.rounds - start.rounds)):
            yield Advice(
                "late_drafts",
                f"The verifier gave up waiting for {draft.name} {missed} times. Its proposer is overloaded "
                "or stalls: give it cores of its own, or add a replica. If the verifier's --max-draft-wait "
                "was lowered, raise it.",
            )
        tokens = _tokens_a_round(start, draft)
        if tokens is not None and tokens < _POOR_TOKENS_A_ROUND:
            yield Advice(
                "low_acceptance",
                f"Few guesses of {draft.name} are accepted: {tokens:.2f} tokens a round, where a good draft "
                "gives 2 or more. Choose one of the target's family that is tuned as the target is (instruct "
                "for instruct) and knows the prompts' language, or a head that was trained for the target.",
            )


def _head(before: pb.SpeculationStatus, verifier: pb.VerifierStatus) -> Iterator[Advice]:
    after, name = verifier.speculation, head_name(verifier)
    if not (head := next((each for each in after.sources if each.name == name), None)):
        return
    # A head's delay is what the first step of a round costs beyond the others.
    if (first_step := head.step_seconds + head.delay_seconds) >= _COSTLY_STEP * after.step_seconds:
        yield Advice(
            "costly_head",
            f"The head {name} costs too much: its first step in a round takes {_milliseconds(first_step)}, "
            f"and the target's step takes {_milliseconds(after.step_seconds)}. Make it smaller, with "
            "--draft-head-quantization int4 or another head (`paceline check` compares sizes), or serve "
            + ("with --no-mtp." if name == "mtp" else "without it."),
        )
    start = next((each for each in before.sources if each.name == name), pb.SourceStatus())
    tokens = _tokens_a_round(start, head)
    if tokens is not None and tokens < _POOR_TOKENS_A_ROUND:
        yield Advice(
            "low_head_acceptance",
            f"Few guesses of the head {name} are accepted: {tokens:.2f} tokens a round, where a good head "
            "gives 2 or more. A head suits only the weights that it was trained for, and not a fine-tune of "
            "them. Choose or train one for this very target, on text like the prompts, or add a draft model.",
        )


def _tokens_a_round(before: pb.SourceStatus, after: pb.SourceStatus) -> float | None:
    """During the run. A draft that had been dropped before it is judged by all its rounds."""
    for start in (before, pb.SourceStatus()):
        rounds, accepted = after.rounds - start.rounds, after.accepted_tokens - start.accepted_tokens
        if rounds >= _ENOUGH_ROUNDS and accepted >= 0:
            return 1 + accepted / rounds
    return None


def _target(cheap_rows: int, requests: int) -> Iterator[Advice]:
    """`requests` run at once on this verifier."""
    if cheap_rows < _ROWS_TO_GAIN:
        yield Advice(
            "costly_rows",
            f"Verifying guesses is costly for this target: a step of {cheap_rows + 1} tokens takes over 1.5 "
            "times as long as a step of one. That is usual on a CPU for 4-bit weights and for mixtures of "
            "experts. Give the verifier more cores (--threads). If it has -q int4, compare its tokens a "
            "second with those of -q int8, which gains more from drafts.",
        )
    elif cheap_rows < _ROWS_TO_GAIN * requests:
        yield Advice(
            "concurrency",
            f"{requests} requests at once leave little room for guesses, in steps that take {cheap_rows} "
            f"tokens cheaply. Speculation gains most with up to {cheap_rows // _ROWS_TO_GAIN} on each "
            "verifier: lower --concurrency, or add verifiers.",
        )


def _unexplained(result: Comparison) -> Advice:
    if result.on.acceptance_rate is None:
        return Advice(
            "no_drafts_verified",
            "No draft was verified. Check that the verifier's --num-speculative-tokens is not 0, and what "
            "`paceline status` says of its proposers.",
        )
    return Advice(
        "unknown",
        "No cause stands out. Other work on the machine or on the verifier disturbs the comparison, so run "
        "it again when both are idle, with a higher --num-prompts. `paceline status` shows what each source "
        "gains.",
    )


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.1f} ms"
