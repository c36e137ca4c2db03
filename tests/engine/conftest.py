import gc

import pytest
import torch

from paceline_engine import kernels


@pytest.fixture(autouse=True, scope="module")
def _process_wide_settings():
    """Loading a model resizes both thread pools. It also collects garbage, which freezing makes quick."""
    threads = torch.get_num_threads()
    gc.freeze()
    yield
    gc.unfreeze()
    torch.set_num_threads(threads)
    if kernels.native:
        kernels.native.set_threads(1)


@pytest.fixture
def native():
    if kernels.unavailable:
        pytest.skip(kernels.unavailable)
    yield kernels.native
    kernels.native.use_variant(kernels.native.variants()[0])
    kernels.native.set_threads(1)


@pytest.fixture(params=kernels.native.variants() if kernels.native else ["none"])
def variant(request, native):
    native.use_variant(request.param)
    return request.param
