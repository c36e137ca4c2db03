"""What the fingerprint takes from the flags that choose a model's files, and from the Hub's cache."""

import hashlib
import shutil

import pytest

from paceline_engine.loading.checkpoint import Checkpoint
from paceline_verifier.fingerprint import fingerprint
from tests.engine.loading.editing import edit_config
from tests.engine.running import load, small_settings
from tests.stack.models import swapped


@pytest.fixture(scope="module")
def of(tiny):
    backend = load(tiny()).backend

    def of(model, **options):
        settings = small_settings(**options)
        return fingerprint(Checkpoint(str(model), settings), settings, backend)

    return of


def test_an_override_or_another_tokenizer_counts_as_the_same_change_to_the_files(of, tiny, tmp_path):
    copy = shutil.copytree(tiny(), tmp_path / "copy")
    assert of(tiny(), hf_overrides={}, tokenizer=str(copy), revision="main") == of(tiny())
    edit_config(copy, rms_norm_eps=0.1)
    assert of(tiny(), hf_overrides={"rms_norm_eps": 0.1}) == of(copy) != of(tiny())
    swapped().save_pretrained(copy)
    assert of(tiny(), tokenizer=str(copy)) == of(tiny(tokenizer=swapped())) != of(tiny())


@pytest.mark.parametrize(("kind", "distinct"), [("linear", 1), ("longrope", 2), ("dynamic", 3)])
def test_the_context_counts_only_where_it_changes_the_frequencies(of, tiny, kind, distinct):
    rope = {"rope_type": kind, "factor": 2.0}
    if kind == "longrope":
        rope |= {"original_max_position_embeddings": 512, "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    found = [
        of(tiny(), hf_overrides={"rope_parameters": rope}, max_model_len=length)
        for length in (None, 100, 512, 600, 1024)
    ]
    assert (len(set(found[:3])), len(set(found))) == (1, distinct)


@pytest.mark.parametrize("shared", [False, True])
def test_weights_in_the_hubs_cache_are_not_read_again(of, tiny, tmp_path, monkeypatch, shared):
    expected, snapshot = of(tiny()), shutil.copytree(tiny(), tmp_path / "models--a--b/snapshots/commit")
    weights = snapshot / "model.safetensors"
    blob = tmp_path / "models--a--b/blobs" / hashlib.sha256(weights.read_bytes()).hexdigest()
    blob.parent.mkdir()
    weights.rename(blob)
    weights.symlink_to(f"../../blobs/{blob.name}")
    if shared:
        (tmp_path / "blobs/ab").mkdir(parents=True)
        blob.rename(tmp_path / "blobs/ab" / ("ab" * 32))
        blob.symlink_to(f"../../blobs/ab/{'ab' * 32}")
    monkeypatch.delattr(hashlib, "file_digest")
    assert of(snapshot) == expected
