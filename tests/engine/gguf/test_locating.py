"""Which files a name such as id:QUANT stands for."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from paceline_engine.errors import ModelError
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.gguf.locating import locate
from paceline_verifier.fingerprint import fingerprint
from tests.engine.loading.conftest import hub  # noqa: F401
from tests.engine.loading.hub import REPOSITORY
from tests.engine.running import load, small_settings

_SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
_FILES = [
    *_SPLIT,
    *("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q6_K_XL.gguf", "m-Q6_K.gguf", "m-Q6_K_L.gguf"),
    *("m-BF16.gguf", "m.f16.gguf", "mmproj-F16.gguf", "a-Q4_0.gguf", "b-Q4_0.gguf"),
]


@pytest.fixture
def published(hub, tmp_path):  # noqa: F811
    for name in _FILES:
        (path := tmp_path / "repository" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    hub.publish(tmp_path / "repository")
    return hub


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("latest", ["m-Q4_K_M.gguf"]),
        ("ud-q4_k_m", ["m-UD-Q4_K_M.gguf"]),
        ("Q6_K", ["m-Q6_K.gguf"]),
        ("Q6_K_XL", ["m-UD-Q6_K_XL.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("b-Q4_0.gguf", ["b-Q4_0.gguf"]),
        ("Q8_0", _SPLIT),
    ],
)
def test_only_the_files_of_the_quant_are_downloaded(published, quant, files):
    assert [path.read_text() for path in locate(f"{REPOSITORY}:{quant}", None)] == files
    assert sorted(published.downloaded) == files


def test_a_repositorys_only_model_is_its_default(tmp_path):
    (tmp_path / "m-mxfp4.gguf").touch()
    assert locate(f"{tmp_path}:latest", None) == [tmp_path / "m-mxfp4.gguf"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"{REPOSITORY}:Q2_K", "has no GGUF file for Q2_K; it has BF16, Q4_0, Q4_K_M, Q6_K, Q6_K_L, Q8_0"),
        (f"{REPOSITORY}:Q4_0", "several files for Q4_0.*a-Q4_0.gguf, b-Q4_0.gguf"),
        (REPOSITORY, f"holds GGUF files. Choose one as {REPOSITORY}:QUANT, where QUANT is one of BF16"),
        (f"{REPOSITORY}:Q8_0@v9", "has no revision 'v9'"),
        ("org/other:Q8_0", "org/other is neither a folder nor a model on the Hub"),
    ],
)
def test_a_name_that_chooses_no_file_is_refused(published, name, message):
    with pytest.raises(ModelError, match=message):
        Checkpoint(name, small_settings())
    assert not published.downloaded


@pytest.mark.parametrize(("suffix", "revision"), [(":Q6_K@v2", None), ("@v2:Q6_K", None), (":Q6_K", "v2")])
def test_a_revision_comes_from_the_name_or_the_flag(published, tmp_path, suffix, revision):
    (tmp_path / "repository/m-Q6_K.gguf").write_text("second")
    published.publish(tmp_path / "repository", "v2")
    assert locate(REPOSITORY + suffix, None, revision)[0].read_text() == "second"


def test_the_cache_serves_offline(published, monkeypatch):
    online = locate(f"{REPOSITORY}:Q8_0", None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(f"{REPOSITORY}:Q8_0", None) == online
    with pytest.raises(ModelError, match="has no GGUF file for Q6_K in the cache, and downloading failed"):
        locate(f"{REPOSITORY}:Q6_K", None)


def test_the_fingerprint_goes_by_a_files_bytes_and_not_by_its_place(converted, hub, tmp_path):  # noqa: F811
    source, settings = Path(converted("llama3", "Q8_0").path), small_settings()
    hub.publish(source.parent)
    blob, changed = shutil.copy(source, tmp_path / "sha256-0a"), tmp_path / "changed.gguf"
    changed.write_bytes(source.read_bytes()[:-4] + bytes(4))
    backend = load(f"{REPOSITORY}:Q8_0").backend
    names = source, f"{REPOSITORY}:Q8_0", f"{source.parent}:Q8_0", blob, changed
    *same, other = (fingerprint(Checkpoint(str(name), settings), settings, backend) for name in names)
    assert len(set(same)) == 1
    assert other not in same
