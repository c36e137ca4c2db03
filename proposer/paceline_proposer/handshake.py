"""The proposer's side of the handshake."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import grpc

from paceline.internal.v1 import draft_pb2 as pb
from paceline_engine.drafting.translation.translator import Translator
from paceline_engine.errors import ModelError
from paceline_engine.host_limits import usable_cores
from paceline_engine.vocabulary import MAX_TOKENIZER_BYTES, MAX_VOCABULARY, Vocabulary, compare
from paceline_proposer.drafter import Drafter
from paceline_proposer.translators import Translators
from paceline_services.errors import RequestError, invalid_argument
from paceline_services.network.placement import own_placement
from paceline_services.protocol.drafts import PROTOCOL_VERSION

Call: TypeAlias = grpc.aio.ServicerContext[pb.DraftRequest, pb.DraftResponse]


@dataclass(frozen=True)
class Terms:
    target: str
    vocabulary_size: int
    drafters: Mapping[str, Drafter]
    warnings: list[str]
    translators: Mapping[str, Translator] = field(default_factory=dict)  # for drafts with another tokenizer


async def negotiate(call: Call, drafters: Mapping[str, Drafter], translators: Translators) -> Terms:
    """Runs the handshake up to the Agreement, which the caller sends. Raises RequestError to refuse."""
    hello = (await _read(call, "hello")).hello
    if hello.protocol_version != PROTOCOL_VERSION:
        raise _refusal(
            f"the verifier speaks draft protocol {hello.protocol_version} "
            f"and the proposer {PROTOCOL_VERSION}; upgrade the older one"
        )
    if not hello.vocabulary_size:
        raise invalid_argument("hello.vocabulary_size", "must be at least 1")
    wanted = [drafter for name, drafter in drafters.items() if not hello.drafts or name in hello.drafts]
    if not wanted:
        raise _refusal(
            f"the verifier wants {', '.join(hello.drafts)}; the proposer hosts {', '.join(drafters)}"
        )
    backend = wanted[0].runner.backend
    placement = own_placement(backend.threads, backend.gpu, usable_cores())
    offer = pb.Offer(protocol_version=PROTOCOL_VERSION, placement=placement)
    for drafter in wanted:
        offer.drafts.add(
            name=drafter.name,
            context_length=drafter.runner.max_model_len,
            vocabulary_digest=drafter.vocabulary.digest,
        )
    await call.write(pb.DraftResponse(offer=offer))

    warnings: list[str] = []
    unfit: dict[str, str] = {}  # with the reason
    if different := [drafter for drafter in wanted if drafter.vocabulary.digest != hello.vocabulary_digest]:
        target = await _read_vocabulary(call)
        for drafter in different:
            try:
                warnings += await asyncio.to_thread(
                    compare, hello.target, target, drafter.name, drafter.vocabulary
                )
            except ModelError as error:
                unfit[drafter.name] = str(error)
    translated: dict[str, Translator] = {}
    if unfit and (hello.translate_drafts or translators.always):
        translated, unfit = await _translate(call, hello, list(unfit), translators)
    warnings += unfit.values()
    fitting = {drafter.name: drafter for drafter in wanted if drafter.name not in unfit}
    if not fitting:
        raise _refusal("; ".join(warnings))
    return Terms(hello.target, hello.vocabulary_size, fitting, warnings, translated)


async def _translate(
    call: Call, hello: pb.Hello, drafts: list[str], translators: Translators
) -> tuple[dict[str, Translator], dict[str, str]]:
    """The translators of those drafts that can have one, and for the others the reason."""
    if not hello.sends_tokenizer:
        reason = "have different tokenizers; upgrade the verifier to translate drafts"
        return {}, {name: f"the draft {name} and the target {hello.target} {reason}" for name in drafts}
    await call.write(pb.DraftResponse(tokenizer_wanted=pb.TokenizerWanted()))
    tokenizer = await _read_tokenizer(call)
    translated, unfit = {}, {}
    for name in drafts:
        try:
            translated[name] = await asyncio.to_thread(translators.between, hello.target, tokenizer, name)
        except ModelError as error:
            unfit[name] = str(error)
    return translated, unfit


async def _read_tokenizer(call: Call) -> bytes:
    data = bytearray()
    while True:
        chunk = (await _read(call, "tokenizer")).tokenizer
        data += chunk.data
        if len(data) > MAX_TOKENIZER_BYTES:
            raise _refusal(
                f"cannot translate drafts: the target's tokenizer is over {MAX_TOKENIZER_BYTES >> 20} MiB"
            )
        if chunk.last:
            return bytes(data)


async def _read_vocabulary(call: Call) -> Vocabulary:
    tokens: list[str] = []
    added: set[int] = set()
    size = 0
    while max(len(tokens), len(added)) <= MAX_VOCABULARY and size <= MAX_TOKENIZER_BYTES:
        chunk = (await _read(call, "vocabulary")).vocabulary
        size += chunk.ByteSize()
        tokens += chunk.tokens
        added.update(chunk.added_ids)
        if chunk.last:
            return Vocabulary(tuple(tokens), frozenset(added))
    raise invalid_argument(
        "vocabulary", f"must have at most {MAX_VOCABULARY} tokens and {MAX_TOKENIZER_BYTES >> 20} MiB"
    )


async def _read(call: Call, kind: str) -> pb.DraftRequest:
    message = await call.read()
    if not isinstance(message, pb.DraftRequest) or message.WhichOneof("kind") != kind:
        raise invalid_argument(kind, "must be the next message of the handshake")
    return message


def _refusal(reason: str) -> RequestError:
    return RequestError(grpc.StatusCode.FAILED_PRECONDITION, None, reason)
