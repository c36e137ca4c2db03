"""Draft models and built-in sources share one set of names."""

from paceline.v1 import generation_pb2 as pb
from paceline_services.protocol.drafts import BUILT_IN_SOURCES
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.speculation.sources import local_providers
from tests.stack.harness import proposer, verifier


def test_the_name_of_every_local_source_is_reserved():
    providers = local_providers(VerifierSettings(model="target", draft_history=True))
    assert {name for each in providers for name in each.names()} <= BUILT_IN_SOURCES


async def test_a_verifier_refuses_a_draft_named_like_a_source_that_is_on(tiny, tmp_path, monkeypatch):
    (tmp_path / "history").symlink_to(tiny())
    monkeypatch.chdir(tmp_path)
    async with proposer("history", "./history") as drafts:
        async with verifier(tiny(), drafts) as running:
            (wholly,) = running.service.api.loaded.proposers.statuses()
        async with verifier(tiny(), drafts, draft_history=True) as running:
            (partly,) = running.service.api.loaded.proposers.statuses()
        async with verifier(
            tiny(), drafts, drafts=("history",), draft_history=True, wait_for=pb.PROPOSER_STATE_REFUSED
        ) as running:
            (refused,) = running.service.api.loaded.proposers.statuses()
    assert set(wholly.drafts) == {"history", "./history"}
    assert partly.drafts == ["./history"]
    assert partly.detail == refused.detail
    assert "call it ./history" in refused.detail
