"""What the drafting policy is told, and what it answers. Plain values: no sequence, link or clock."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from paceline_engine.cost import StepCost
from paceline_engine.drafting.growth import Limits
from paceline_verifier.settings import VerifierSettings


@dataclass(frozen=True, slots=True, kw_only=True)
class SequenceState:
    """One sequence of the batch."""

    produced: int
    remaining: int  # of max_tokens
    max_depth: int
    greedy: bool = True
    gets_token: bool = True  # from this step; false in the middle of a prefill
    values: Sequence[float] = ()  # of the draft nodes that it has already, best first


@dataclass(frozen=True, slots=True, kw_only=True)
class Quote:
    """What a draft model would cost one sequence now, and what it has done for it so far."""

    host: Hashable  # where it would run
    cost: StepCost  # of the draft's steps
    overhead: float = 0.0  # seconds of network and queueing for each request
    competes: bool = False  # for the target's cores or GPU
    works_ahead: bool = True  # it can draft while the target's step runs
    backlog: int = 1  # tokens that it must read before it can guess
    context: int = 0  # tokens that it would attend to
    has_tree_ahead: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    """A draft model that a sequence could ask."""

    index: int  # in `Snapshot.sequences`
    sequence: SequenceState
    draft: str
    quote: Quote
    acceptance: float  # of the draft's first guesses, over the last few dozen tokens
    lasting_acceptance: float  # over the last few hundred
    calibration: Sequence[float] = ()

    @property
    def kind(self) -> tuple[str, bool]:
        """Acceptance is learned for each draft, separately for greedy and for sampled requests."""
        return self.draft, self.sequence.greedy


@dataclass(frozen=True, slots=True)
class Snapshot:
    settings: VerifierSettings
    cost: StepCost  # of the target's step, at these sequences' contexts
    sequences: Sequence[SequenceState]
    candidates: Sequence[Candidate]
    prefill_rows: int = 0  # that other requests will add to the step

    @property
    def rows(self) -> int:
        """Of the step, without drafts."""
        return len(self.sequences) + self.prefill_rows


@dataclass(frozen=True, slots=True)
class Order:
    """A request for one tree."""

    candidate: Candidate
    limits: Limits
    shape: tuple[int, int]  # the depth and width to use if the shape must be fixed in advance
    seconds: float  # how long to wait for the tree; or, when drafting ahead, how long the draft may work
    max_catch_up: int = 0  # the most context that the draft may read; 0 for all
    probe: bool = False  # only to measure acceptance
