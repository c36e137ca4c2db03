"""The verifier's side of the handshake."""

from dataclasses import dataclass
from typing import TypeAlias

import grpc

from paceline.internal.v1 import draft_pb2 as pb
from paceline_engine.vocabulary import Vocabulary
from paceline_services.protocol.drafts import PROTOCOL_VERSION

Call: TypeAlias = "grpc.aio.StreamStreamCall[pb.DraftRequest, pb.DraftResponse]"

_CHUNK_TOKENS = 16384


class Refused(Exception):
    """The proposer answers, and cannot work with this verifier."""


@dataclass(frozen=True)
class Target:
    name: str
    vocabulary: Vocabulary
    vocabulary_size: int
    placement: pb.Placement
    wanted_drafts: tuple[str, ...]


async def shake_hands(call: Call, target: Target) -> tuple[pb.Offer, pb.Agreement]:
    vocabulary = target.vocabulary
    hello = pb.Hello(
        protocol_version=PROTOCOL_VERSION,
        target=target.name,
        vocabulary_digest=vocabulary.digest,
        vocabulary_size=target.vocabulary_size,
        drafts=target.wanted_drafts,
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
    return offer, (await _read(call, "agreement")).agreement


async def _read(call: Call, kind: str) -> pb.DraftResponse:
    message = await call.read()
    if not isinstance(message, pb.DraftResponse) or message.WhichOneof("kind") != kind:
        raise Refused(f"the proposer sent no {kind} in the handshake")
    return message
