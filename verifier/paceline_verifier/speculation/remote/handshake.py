"""The verifier's side of the handshake."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import grpc

from paceline.internal.v1 import draft_pb2 as pb
from paceline_engine.vocabulary import Vocabulary
from paceline_services.protocol.drafts import PROTOCOL_VERSION

Call: TypeAlias = "grpc.aio.StreamStreamCall[pb.DraftRequest, pb.DraftResponse]"

_CHUNK_TOKENS = 16384
_CHUNK_BYTES = 1 << 20


class Refused(Exception):
    """The proposer answers, and cannot work with this verifier."""


@dataclass(frozen=True)
class Target:
    name: str
    vocabulary: Vocabulary
    vocabulary_size: int
    placement: pb.Placement
    wanted_drafts: tuple[str, ...]
    translate_drafts: bool = False
    tokenizer_json: Callable[[], str] | None = None  # called only if a proposer asks, as it takes a while
    own_sources: frozenset[str] = frozenset()  # the verifier's, whose names no draft model may have


async def shake_hands(call: Call, target: Target) -> tuple[pb.Offer, pb.Agreement]:
    vocabulary = target.vocabulary
    hello = pb.Hello(
        protocol_version=PROTOCOL_VERSION,
        target=target.name,
        vocabulary_digest=vocabulary.digest,
        vocabulary_size=target.vocabulary_size,
        drafts=target.wanted_drafts,
        translate_drafts=target.translate_drafts,
        sends_tokenizer=target.tokenizer_json is not None,
    )
    await call.write(pb.DraftRequest(hello=hello))
    offer = (await _read(call, "offer")).offer
    if offer.protocol_version != PROTOCOL_VERSION:
        raise Refused(
            f"the proposer speaks draft protocol {offer.protocol_version} and the verifier {PROTOCOL_VERSION}"
        )
    if any(draft.vocabulary_digest != vocabulary.digest for draft in offer.drafts):
        for start in range(0, len(vocabulary.tokens), _CHUNK_TOKENS):
            end = start + _CHUNK_TOKENS
            chunk = pb.VocabularyChunk(
                tokens=vocabulary.tokens[start:end],
                added_ids=[index for index in vocabulary.added if start <= index < end],
                last=end >= len(vocabulary.tokens),
            )
            await call.write(pb.DraftRequest(vocabulary=chunk))
    message = await _read(call, "agreement", "tokenizer_wanted")
    if message.HasField("tokenizer_wanted"):
        data = (await asyncio.to_thread(target.tokenizer_json)).encode() if target.tokenizer_json else b""
        for start in range(0, len(data) or 1, _CHUNK_BYTES):
            part = pb.TokenizerChunk(
                data=data[start : start + _CHUNK_BYTES], last=start + _CHUNK_BYTES >= len(data)
            )
            await call.write(pb.DraftRequest(tokenizer=part))
        message = await _read(call, "agreement")
    return offer, message.agreement


async def _read(call: Call, kind: str, *others: str) -> pb.DraftResponse:
    message = await call.read()
    if not isinstance(message, pb.DraftResponse) or message.WhichOneof("kind") not in (kind, *others):
        raise Refused(f"the proposer sent no {kind} in the handshake")
    return message
