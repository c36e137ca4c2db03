"""A request after admission: tokenized, checked, and with every option resolved."""

from dataclasses import dataclass, field

from paceline_engine.sampling import Sampling

LOOKUP = "lookup"
PREDICTION = "prediction"


@dataclass(frozen=True, kw_only=True)
class Request:
    id: str = ""
    prompt: tuple[int, ...]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int  # no more than the context has room for
    stop: tuple[str, ...] = ()
    eos: frozenset[int] = frozenset()
    cache_salt: str = ""
    max_depth: int = 0  # 0 turns speculation off
    sources: frozenset[str] = frozenset()  # empty for all
    prediction: tuple[int, ...] = ()
    rejection: bool = False  # the acceptance rule; coupled otherwise
    counted: bool = True  # in the metrics; the warm-up is not

    def may_use(self, source: str) -> bool:
        return not self.sources or source in self.sources
