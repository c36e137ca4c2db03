"""The CUDA backend's tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

from importlib.util import find_spec

import pytest
import torch

collect_ignore_glob = [] if find_spec("triton") else ["*"]  # it is built only for Linux


@pytest.fixture(scope="session")
def device():
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    from tests.engine.cuda import interpreter

    interpreter.install()
    return torch.device("cpu")


@pytest.fixture
def on_cuda(device, monkeypatch):
    """The engine's settings for the CUDA backend, with few buckets, because the interpreter is slow."""
    from paceline_engine.backends.cuda import graphs
    from tests.engine.cuda.recording import recorded_graphs

    monkeypatch.setattr(graphs, "_BUCKETS", (2, 16))
    with recorded_graphs():
        yield {"backend": "cuda", "device": str(device), "max_num_batched_tokens": 16}
