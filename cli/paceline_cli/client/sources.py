"""How the commands name a verifier's draft sources."""

from paceline.v1 import generation_pb2 as pb
from paceline_services.protocol.drafts import BUILT_IN_SOURCES, USUAL_SOURCES


def draft_labels(proposer: pb.ProposerStatus) -> list[str]:
    return [
        f"{name} (translated)" if name in proposer.translated_drafts else name for name in proposer.drafts
    ]


def head_name(verifier: pb.VerifierStatus) -> str | None:
    """Of its draft head: `mtp`, or else the source that is neither built in nor on a proposer."""
    others = {*BUILT_IN_SOURCES - {"mtp"}, *(name for each in verifier.proposers for name in each.drafts)}
    return next((name for name in verifier.speculation.available_sources if name not in others), None)


def source_labels(verifier: pb.VerifierStatus) -> dict[str, str]:
    head = head_name(verifier)
    return {
        name: f"{name} (head)" if name == head else name for name in verifier.speculation.available_sources
    }


def drafts_summary(verifier: pb.VerifierStatus) -> str:
    """Its draft models, and then any other sources that not every verifier has."""
    models = [label for proposer in verifier.proposers for label in draft_labels(proposer)]
    known = {*USUAL_SOURCES, *(name for proposer in verifier.proposers for name in proposer.drafts)}
    others = [label for name, label in source_labels(verifier).items() if name not in known]
    hint = "" if models or head_name(verifier) else "; add a model or a head with --draft"
    return (", ".join(models + others) or "none") + hint
