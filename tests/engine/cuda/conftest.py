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
