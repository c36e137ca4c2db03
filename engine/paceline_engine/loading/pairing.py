"""Checks a target and a draft or head as loading and the handshake do, but offline and without weights."""

from dataclasses import dataclass

from paceline_engine.errors import ModelError
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.heads.reading import HeadReader
from paceline_engine.loading.skeleton import skeleton_of
from paceline_engine.loading.step_size import StepSize, head_step_size, step_size
from paceline_engine.settings import EngineSettings, HeadSettings
from paceline_engine.vocabulary import check_translatable, compare

# A draft that costs this share of the target's step, and is right 70% of the time, gains at most 1.7 / 1.5.
_DOUBTFUL_SHARE = 0.5


@dataclass(frozen=True)
class Pairing:
    """A draft that can guess for a target."""

    target: StepSize
    draft: StepSize
    tokenizer_warnings: list[str]
    guesses: int = 1  # tokens in a row from one step of the draft

    @property
    def share(self) -> float:
        """The size of the draft's step over that of the target's."""
        return self.draft.weight_bytes / self.target.weight_bytes

    def warnings(self, draft_name: str) -> list[str]:
        if (share := self.share / self.guesses) < _DOUBTFUL_SHARE:
            return self.tokenizer_warnings
        verdict, cost = ("cannot", "as long") if share >= 1 else ("is unlikely to", "half as long")
        too_large = (
            f"the draft {draft_name} is too large, and {verdict} pay: on the same hardware, guessing a token "
            f"takes at least {cost} as generating it. Choose a draft under a fifth of the target's size, "
            "or none"
        )
        return [*self.tokenizer_warnings, too_large]


def check_pair(
    target: str,
    draft: str,
    settings: EngineSettings,
    draft_settings: EngineSettings | None = None,
    *,
    translate_drafts: bool = False,
) -> Pairing:
    """Raises ModelError if `draft` cannot guess for `target`."""
    target_files, target_size = _checked(target, settings, draft=False)
    draft_files, draft_size = _checked(draft, draft_settings or settings, draft=True)
    try:
        warnings = compare(target, target_files.vocabulary, draft, draft_files.vocabulary)
    except ModelError:
        if not translate_drafts:
            raise
        check_translatable(target, target_files.tokenizer)
        check_translatable(draft, draft_files.tokenizer)
        warnings = [
            f"the draft {draft} and the target {target} have different tokenizers, so drafts will be "
            "translated"
        ]
    return Pairing(target_size, draft_size, warnings)


def check_head(target: str, settings: EngineSettings, head: HeadSettings) -> Pairing | None:
    """None if the target would be served without a head. Raises ModelError if it could not be served."""
    checkpoint = Checkpoint(target, settings)
    skeleton, reader = skeleton_of(checkpoint, settings), HeadReader(checkpoint, settings, head)
    target_size = step_size(checkpoint, skeleton, settings, draft=False)
    _ = checkpoint.vocabulary  # a head has no tokenizer, but the target needs one
    if built := reader.check_config(skeleton):
        with reader.guarding():
            size = head_step_size(built, checkpoint, skeleton, settings, head)
            return Pairing(target_size, size, [], guesses=max(1, built.block_size - 1))
    return None


def _checked(name: str, settings: EngineSettings, *, draft: bool) -> tuple[Checkpoint, StepSize]:
    """Of a model whose architecture and quantisation can be served."""
    checkpoint = Checkpoint(name, settings)
    size = step_size(checkpoint, skeleton_of(checkpoint, settings), settings, draft=draft)
    return checkpoint, size
