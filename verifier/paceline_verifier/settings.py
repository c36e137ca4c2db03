"""The verifier's settings. Imports nothing heavy, so the command line can use it."""

from dataclasses import dataclass, field

from paceline_engine.settings import EngineSettings


@dataclass(frozen=True, kw_only=True)
class VerifierSettings:
    model: str
    engine: EngineSettings = field(default_factory=EngineSettings)
    served_model_name: str | None = None
    # A Jinja template, or the path of a file that holds one.
    chat_template: str | None = None
    # "auto" for the model's own generation_config.json, "none" (or "vllm") for neutral defaults, or a path.
    generation_config: str = "auto"
    proposers: tuple[str, ...] = ()
    # Which of the proposers' drafts to use; empty means every compatible one.
    drafts: tuple[str, ...] = ()
    num_speculative_tokens: int = 8
