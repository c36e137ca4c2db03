import pytest

from paceline_engine.errors import ModelError
from tests.stack.harness import engine, verifier


async def test_a_warm_up_that_is_refused_is_reported_as_the_models_fault(tiny):
    with pytest.raises(ModelError, match=r"in the warm-up, .* the context is 1 tokens"):
        async with verifier(tiny(), engine=engine(max_model_len=1)):
            pass


async def test_a_warm_up_that_fails_is_reported_as_the_models_fault(tiny, monkeypatch):
    monkeypatch.setattr("paceline_verifier.sequence.Sequence.commit", lambda *arguments: 1 / 0)
    with pytest.raises(ModelError, match="in the warm-up, the verifier failed on this request"):
        async with verifier(tiny()):
            pass
