import shutil

import pytest
from huggingface_hub import constants

from tests.engine.loading.hub import running_hub


@pytest.fixture
def folder(tiny, tmp_path):
    """A tiny Llama that the test may change."""
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The Hub client calls this stand-in, and starts with an empty cache."""
    with running_hub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub
