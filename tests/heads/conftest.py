import functools

import pytest

from tests.heads import cases, constructed


@pytest.fixture(autouse=True)
def _punctual_masks(monkeypatch):
    """On a busy machine, a late mask would drop the rest of a draft."""
    monkeypatch.setattr("paceline_verifier.core.committing._MASK_WAIT_ALONE", 20)


@pytest.fixture(scope="session")
def case_of(tmp_path_factory):
    """`case_of(name)` is one of `cases.CASES`. Its files are shared, so leave them as they are."""
    return functools.cache(lambda name: cases.build(name, tmp_path_factory.mktemp("case")))


@pytest.fixture(scope="session")
def right(tmp_path_factory):
    """`right(method)` is a target with a head that is always right. Its files are shared too."""
    return functools.cache(lambda method: constructed.build(method, tmp_path_factory.mktemp(method)))
