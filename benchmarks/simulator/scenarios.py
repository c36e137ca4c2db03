"""The machines and loads that a policy should do well on."""

from dataclasses import dataclass, field, replace

from paceline_engine.cost import StepCost


@dataclass(frozen=True)
class Machine:
    target: StepCost
    draft: StepCost  # of the small draft

    def draft_cost(self, name: str) -> StepCost:
        size, small = {"small": 1, "large": 2.5}[name], self.draft
        return replace(small, floor=size * small.floor, per_row=size * small.per_row)


# The default pair on two Zen 3 cores, from benchmarks/steps.py.
_DRAFT = StepCost(0.0061, 0.0011, 7e-7, 3e-7, tile_rows=6)
CPU = Machine(StepCost(0.111, 0.0195, 6.4e-6, 2e-6, tile_rows=6), _DRAFT)
CPU_INT4 = Machine(StepCost(0.035, 0.0145, 6.4e-6, 2e-6, tile_rows=6), _DRAFT)
# The same on two Zen 5 cores, where a dozen rows cost about what one does.
_WIDE_DRAFT = StepCost(0.004, 0.00033, 4e-7, 1e-7, tile_rows=6)
WIDE_CPU = Machine(StepCost(0.055, 0.0046, 4e-6, 6e-7, tile_rows=6), _WIDE_DRAFT)
WIDE_CPU_INT4 = Machine(StepCost(0.022, 0.0032, 4e-6, 6e-7, tile_rows=6), _WIDE_DRAFT)
# Assumed, not measured: an 8B target and a 1B draft on a GPU, where a hundred rows cost about what one does.
GPU = Machine(StepCost(0.012, 0.00012, 1e-7, 4e-9), StepCost(0.002, 0.00002, 2.5e-8, 1e-9))


def slowed(cost: StepCost, floor: float, rows: float) -> StepCost:
    """As a service measures it while other programs use its cores."""
    return replace(
        cost,
        floor=floor * cost.floor,
        per_cached=floor * cost.per_cached,
        per_row=rows * cost.per_row,
        per_attended=rows * cost.per_attended,
    )


@dataclass(frozen=True)
class Scenario:
    machine: Machine = CPU
    measured: Machine | None = None  # what the services found when they started, if that was wrong
    clients: int = 1
    shared_cores: bool = True
    round_trip: float = 0.002
    drafts: tuple[str, ...] = ("small",)  # each on a proposer of its own
    wrong_share: float = 0.0  # of the requests, from the first on, for which every guess is wrong
    tasks: tuple[str, ...] = ()  # empty for all
    padding: int = 0  # tokens put before each prompt, which change no guess
    answer_tokens: int = 1024  # answers end here at the latest, without notice
    max_tokens: int = 1024
    decode_only: bool = True  # with one client, time each answer from its first token
    settings: dict[str, object] = field(default_factory=dict)  # of the verifier


_LONG = ("long", "summarization", "rag")
SCENARIOS = {
    "one": Scenario(),
    "int4": Scenario(CPU_INT4),
    "four": Scenario(clients=4),
    "sixteen": Scenario(clients=16),
    "wide": Scenario(WIDE_CPU, round_trip=0.004),
    "wide-int4": Scenario(WIDE_CPU_INT4, round_trip=0.004),
    "wide-four": Scenario(WIDE_CPU, clients=4, round_trip=0.004),
    "wide-sixteen": Scenario(WIDE_CPU, clients=16, round_trip=0.004),
    "target-timed-busy": Scenario(WIDE_CPU_INT4, Machine(slowed(WIDE_CPU_INT4.target, 1, 4), _WIDE_DRAFT)),
    "draft-timed-busy": Scenario(WIDE_CPU_INT4, Machine(WIDE_CPU_INT4.target, slowed(_WIDE_DRAFT, 6, 6))),
    "long": Scenario(tasks=_LONG),
    "long-short": Scenario(tasks=_LONG, max_tokens=10, decode_only=False),
    "long-brief": Scenario(tasks=_LONG, answer_tokens=4, decode_only=False),
    "4k-context": Scenario(padding=4000),
    "useless": Scenario(wrong_share=1.0, settings={"prompt_lookup": False}),
    "recovering": Scenario(wrong_share=0.25),
    "two-drafts": Scenario(drafts=("large", "small")),
    "own-cores": Scenario(shared_cores=False),
    "own-cores-four": Scenario(clients=4, shared_cores=False),
    "own-cores-two-drafts": Scenario(shared_cores=False, drafts=("large", "small")),
    "far": Scenario(shared_cores=False, round_trip=0.05),
    "gpu": Scenario(GPU, round_trip=0.0005),
    "gpu-16k-context": Scenario(GPU, padding=16_000, round_trip=0.0005),
    "gpu-cpu-draft": Scenario(Machine(StepCost(0.04, 0.0004), _DRAFT), shared_cores=False, padding=1000),
    "gpu-sixteen": Scenario(GPU, clients=16, round_trip=0.0005),
    "gpu-apart-sixteen": Scenario(GPU, clients=16, shared_cores=False, round_trip=0.001),
    "gpu-far-crowd": Scenario(GPU, clients=48, shared_cores=False, round_trip=0.01),
}
