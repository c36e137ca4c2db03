import os
import subprocess

import pytest

from tests.release.checkout import build_kernels, extract


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    try:
        return extract(tmp_path_factory.mktemp("release"))
    except subprocess.CalledProcessError:
        if os.environ.get("CI"):
            raise
        pytest.skip("this checkout lacks the released commit; run `git fetch --unshallow`")


@pytest.fixture(scope="session")
def built_release(release):
    return build_kernels(release)
