import pytest


@pytest.fixture
def punctual_masks(monkeypatch):
    """For tests that count drafts under a grammar. On a busy machine, drafting would go on without it."""
    monkeypatch.setattr("paceline_proposer.drafter._MASK_WAIT_ALONE", 20)
    monkeypatch.setattr("paceline_verifier.inputs.grammars.compiling._DRAFT_SECONDS", 20)
    monkeypatch.setattr("paceline_verifier.core.committing._MASK_WAIT_ALONE", 20)
