"""The handshake's verdict on a pair, reached offline and without weights."""

from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.settings import EngineSettings
from paceline_engine.vocabulary import compare


def check_pair(target: str, draft: str, settings: EngineSettings) -> list[str]:
    """Returns warnings if `draft` can guess for `target`, and raises ModelError if it cannot."""
    return compare(
        target, Checkpoint(target, settings).vocabulary, draft, Checkpoint(draft, settings).vocabulary
    )
