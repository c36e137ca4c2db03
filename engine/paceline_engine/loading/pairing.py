"""Checks a target's and a draft's tokenizers as the handshake does, but offline and without weights."""

from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.settings import EngineSettings
from paceline_engine.vocabulary import compare


def check_pair(target: str, draft: str, settings: EngineSettings) -> list[str]:
    """Returns warnings if `draft` can guess for `target`, and raises ModelError if it cannot."""
    return compare(
        target, Checkpoint(target, settings).vocabulary, draft, Checkpoint(draft, settings).vocabulary
    )
