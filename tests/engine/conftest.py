import pytest
import torch

from paceline_engine import kernels


@pytest.fixture(autouse=True, scope="module")
def _process_wide_settings():
    """Loading a model resizes both thread pools."""
    threads = torch.get_num_threads()
    yield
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
