"""NCCL takes a link's memory at its first use, so no step may be the first to use one."""

from paceline_engine.parallel.group import Group
from tests.engine.ranks import parallel
from tests.heads.cases import build
from tests.heads.teacher_forcing import exact_head, head_logits


def test_every_rank_that_sends_taps_or_logits_has_opened_its_link_while_loading(tmp_path, monkeypatch):
    senders, case = set(), build("dflash", tmp_path)

    def from_rank(group, rank, into, original=Group.from_rank):
        senders.add(rank)
        return original(group, rank, into)

    monkeypatch.setattr(Group, "from_rank", from_rank)
    with parallel(str(case.target), 1, 3, head=exact_head(case), max_model_len=64) as (runner, _):
        opened = senders.copy()
        senders.clear()
        head_logits(runner, case.tokens, [0])

    assert opened == senders == {1, 2}
