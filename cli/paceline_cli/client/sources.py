"""How the commands name a verifier's draft sources."""

from paceline.v1 import generation_pb2 as pb

_USUAL_SOURCES = ("grammar", "lookup", "prediction")  # any verifier has them by default


def draft_labels(proposer: pb.ProposerStatus) -> list[str]:
    return [
        f"{name} (translated)" if name in proposer.translated_drafts else name for name in proposer.drafts
    ]


def drafts_summary(verifier: pb.VerifierStatus) -> str:
    """Its draft models, and then any other sources that not every verifier has."""
    models = [label for proposer in verifier.proposers for label in draft_labels(proposer)]
    known = {*_USUAL_SOURCES, *(name for proposer in verifier.proposers for name in proposer.drafts)}
    others = [name for name in verifier.speculation.available_sources if name not in known]
    hint = "" if models else "; add a model with --draft MODEL"
    return (", ".join(models + others) or "none") + hint
