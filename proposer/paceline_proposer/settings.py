"""The proposer's settings. Imports nothing heavy, so the command line can use it."""

from dataclasses import dataclass, field

from paceline_engine.settings import EngineSettings


@dataclass(frozen=True, kw_only=True)
class ProposerSettings:
    models: tuple[str, ...]
    engine: EngineSettings = field(default_factory=EngineSettings)
    # Drafts for any verifier whose target has another tokenizer, whether it asks for that or not.
    translate_drafts: bool = False
    # After this many seconds a step counts as stalled.
    step_timeout: float = 120.0
