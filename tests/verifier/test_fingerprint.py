import json
import shutil

from paceline_engine.loading.checkpoint import Checkpoint
from paceline_verifier.fingerprint import fingerprint
from tests.engine.running import load, small_settings
from tests.stack.models import swapped


def test_the_fingerprint_follows_what_changes_tokens_and_nothing_else(tiny, tmp_path):
    def of(model, backend="fused", *, draft=False, **changes):
        settings, runner = small_settings(**changes), load(model, backend, draft=draft, **changes)
        return fingerprint(Checkpoint(str(model), settings), settings, runner.backend)

    copy = shutil.copytree(tiny(), tmp_path / "copy")
    assert of(copy, threads=2, max_num_seqs=1) == of(tiny())
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    different = [
        of(tiny()),
        of(copy),
        of(tiny(noise=0.01)),
        of(tiny(tokenizer=swapped())),
        of(tiny(), draft=True),  # int8 weights, under the same flags
        of(tiny(), "packed"),
        of(tiny(), "reference"),
        of(tiny(), kv_cache_dtype="float16"),
    ]
    assert len(set(different)) == len(different)
