"""Checks a target and a draft as loading and the handshake do, but offline and without weights."""

from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.skeleton import skeleton_of
from paceline_engine.quant.formats import scheme_of
from paceline_engine.settings import EngineSettings
from paceline_engine.vocabulary import Vocabulary, compare


def check_pair(
    target: str, draft: str, settings: EngineSettings, draft_settings: EngineSettings | None = None
) -> list[str]:
    """Returns warnings if `draft` can guess for `target`, and raises ModelError if it cannot."""
    return compare(target, _checked(target, settings), draft, _checked(draft, draft_settings or settings))


def _checked(name: str, settings: EngineSettings) -> Vocabulary:
    """The vocabulary of a model whose architecture and quantisation can be served."""
    checkpoint = Checkpoint(name, settings)
    skeleton_of(checkpoint, settings)
    with checkpoint.reading("config"):
        scheme_of(checkpoint.config, checkpoint.folder)
    return checkpoint.vocabulary
