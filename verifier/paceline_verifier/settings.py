"""The verifier's settings. Imports nothing heavy, so the command line can use it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from paceline_engine.settings import EngineSettings, HeadSettings


@dataclass(frozen=True, kw_only=True)
class VerifierSettings:
    model: str
    engine: EngineSettings = field(default_factory=EngineSettings)
    head: HeadSettings = field(default_factory=HeadSettings)
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    served_model_name: str | None = None
    served_model_aliases: tuple[str, ...] = ()
    # A Jinja template, or the path of a file that holds one.
    chat_template: str | None = None
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    # The name of a tool dialect, for a model whose template shows none.
    tool_call_parser: str | None = None
    # Control tokens typed inside a chat's messages count as tokens, not as text.
    trust_message_tokens: bool = False
    # "auto" for the model's own generation_config.json, "none" (or "vllm") for neutral defaults, or a path.
    generation_config: str = "auto"
    override_generation_config: dict[str, Any] = field(default_factory=dict)
    proposers: tuple[str, ...] = ()
    # Of each name's addresses. Past this, the verifier keeps to a subset of its own.
    max_proposers: int = 16
    # Which of the proposers' drafts to use; empty means every compatible one.
    drafts: tuple[str, ...] = ()
    num_speculative_tokens: int = 16
    # The most children of a node in a draft model's tree; 1 gives chains.
    speculative_width: int = 3
    # "fixed" drafts to the ceiling from every source and verifies it all, whether that pays or not.
    speculation_budget: Literal["adaptive", "fixed"] = "adaptive"
    # "auto" drafts ahead with proposers that do not compete with the verifier for cores.
    speculate_ahead: Literal["auto", "on", "off"] = "auto"
    prompt_lookup: bool = True
    # Drafts from earlier prompts and answers under the same cache salt, of which it keeps this many tokens.
    draft_history: bool = False
    draft_history_tokens: int = 1_000_000
    # Asks proposers for their drafts with another tokenizer too.
    translate_drafts: bool = False
    acceptance: Literal["coupled", "rejection"] = "coupled"
    # The most seconds that a token waits for a draft.
    max_draft_wait: float = 2.0
    # After this many seconds a step counts as stalled.
    step_timeout: float = 120.0
    # Choices that may be open beyond the engine's max_num_seqs. As many again are kept for moved requests.
    max_waiting_requests: int = 1024
