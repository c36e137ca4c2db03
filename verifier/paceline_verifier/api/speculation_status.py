"""The part of a verifier's status that says what speculation has done."""

from bisect import bisect_right
from collections.abc import Iterable

from paceline.v1 import generation_pb2 as pb
from paceline_engine.cost import StepCost
from paceline_verifier.speculation.ledger import Account, Ledger

_CHEAP = 1.5  # times a step of one row
_ROWS = range(1, 4097)


def speculation_status(ledger: Ledger, cost: StepCost, available: Iterable[str] = ()) -> pb.SpeculationStatus:
    ended, one_row = ledger.ended, cost.seconds(1)

    def source(name: str, account: Account) -> pb.SourceStatus:
        step_seconds, delay_seconds = ledger.quotes.get(name, (None, None))
        return pb.SourceStatus(
            name=name,
            rounds=account.rounds,
            drafted_tokens=account.drafted,
            accepted_tokens=account.accepted,
            acceptance_rate=account.accepted / account.drafted if account.rounds else None,
            tokens_per_round=1 + account.accepted / account.rounds if account.rounds else None,
            estimated_speedup=ended.speedup(account),
            step_seconds=step_seconds,
            delay_seconds=delay_seconds,
            missed_deadlines=account.missed_deadlines,
        )

    names = sorted({*ended.sources, *ledger.quotes})
    return pb.SpeculationStatus(
        total=source("", ended.together()),
        sources=[source(name, ended.sources.get(name, Account())) for name in names],
        step_seconds=one_row,
        cheap_rows=bisect_right(_ROWS, _CHEAP * one_row, key=cost.seconds),
        available_sources=sorted(available),
    )
