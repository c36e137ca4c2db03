"""One choice of a request (n choices give n Requests) after admission: tokenized, checked and resolved."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from paceline_engine.grammar.masks import Grammar
from paceline_engine.sampling.processors import Penalties
from paceline_engine.sampling.sampler import Sampling
from paceline_verifier.dialects.dialect import AnswerFormat

HISTORY = "history"  # the name of the source that --draft-history adds


@dataclass(frozen=True, kw_only=True)
class Request:
    id: str = ""
    traceparent: str = ""
    prompt: tuple[int, ...]
    cache_salt: str = ""
    tenant: str = ""
    counted: bool = True  # in the metrics; the warm-up is not
    moved: bool = False  # from another verifier

    sampling: Sampling = field(default_factory=Sampling)
    penalties: Penalties = field(default_factory=Penalties)
    grammar: Grammar | None = None  # at its start, and this choice's own
    max_tokens: int  # no more than the context has room for
    stop: tuple[str, ...] = ()
    end_tokens: frozenset[int] = frozenset()

    max_unread: int = 1 << 30  # tokens that may pile up for a slow reader
    echo: str = ""
    logprobs: int | None = None  # how many alternatives
    prompt_logprobs: int | None = None
    chat: bool = False
    shown_tokens: frozenset[int] | None = frozenset()  # special tokens to keep in the text; None for all
    drops_first_space: bool = False  # the tokenizer starts every text with one
    answer: AnswerFormat = field(default_factory=AnswerFormat)
    thinking_budget: int | None = None  # tokens
    reasoning_ends: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # each closer's tokens
    parallel_calls: bool = True

    max_depth: int = 0  # 0 turns speculation off
    sources: frozenset[str] = frozenset()  # empty for all
    prediction: tuple[int, ...] = ()
    draft_grammar: str = ""  # the grammar's source, if proposers can afford to compile it
    rejection: bool = False  # the acceptance rule; coupled otherwise

    def may_use(self, source: str) -> bool:
        return not self.sources or source in self.sources
