import functools
import gc
import os
from pathlib import Path

import pytest

from paceline_services.network.addresses import reserved_port

# Triton reads this when it is imported, which transformers may do in any test.
if not Path("/dev/nvidiactl").exists():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """Loading a model collects garbage, and would walk all that has been imported so far each time."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    # Some tests log lone surrogates, which cannot travel from one of xdist's workers.
    report = yield
    report.sections = [
        (name, text.encode(errors="backslashreplace").decode()) for name, text in report.sections
    ]
    return report


@pytest.fixture
def port():
    """A loopback port on which nothing listens until the test starts a server there."""
    with reserved_port() as reserved:
        yield reserved


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **options)` is the folder of `save_tiny`'s model. It is shared, so leave it as it is."""
    from tests.tiny import save_tiny  # here, so that tests without a model do not import torch

    @functools.cache
    def saved(family="llama", **options):
        return save_tiny(tmp_path_factory.mktemp(family), family, **options)

    return saved
