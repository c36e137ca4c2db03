import json

import pytest

from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.settings import EngineSettings
from tests.engine.loading.editing import edit_config, logits_of, refusal
from tests.engine.running import assert_same_bits, load

LINEAR = {"rope_type": "linear", "factor": 2.0}
OLD_LAYOUT = {"rope_theta": 5e5, "rope_scaling": None}
OLD_SCALED = {"rope_theta": 5e5, "rope_scaling": {"type": "dynamic", "factor": 4.0}}
NEW_LAYOUT = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}


def config_of(folder, fields, **overrides):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | fields))
    return Checkpoint(str(folder), EngineSettings(hf_overrides=overrides)).config


def test_an_override_gives_the_logits_of_an_edited_file(tiny, folder):
    edit_config(folder, rms_norm_eps=0.5)
    assert_same_bits(logits_of(load(tiny(), hf_overrides={"rms_norm_eps": 0.5})), logits_of(load(folder)))


@pytest.mark.parametrize("fields", [OLD_LAYOUT, OLD_SCALED, NEW_LAYOUT])
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_scaling": LINEAR}, LINEAR | {"rope_theta": 5e5}),
        ({"rope_parameters": LINEAR}, LINEAR | {"rope_theta": 5e5}),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, LINEAR | {"rope_theta": 5e5}),
        ({"rope_scaling": None, "rope_theta": 7.0}, {"rope_type": "default", "rope_theta": 7.0}),
    ],
)
def test_rope_may_be_overridden_in_either_spelling_whichever_the_file_has(
    tmp_path, fields, overrides, expected
):
    assert config_of(tmp_path, fields, **overrides).rope_parameters.items() >= expected.items()


def test_fields_that_transformers_derives_follow_an_override(tmp_path):
    assert config_of(tmp_path, {"hidden_size": 64}, num_attention_heads=2).head_dim == 32


def test_an_object_is_merged_into_the_files(tmp_path):
    fields = {"model_type": "mistral3", "text_config": {"model_type": "mistral", "vocab_size": 7}}
    text = config_of(tmp_path, fields, text_config={"sliding_window": 9}).text_config
    assert (text.vocab_size, text.sliding_window) == (7, 9)


def test_an_override_reaches_a_config_that_comes_with_its_own_code(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    code = "from transformers import PreTrainedConfig\nclass Own(PreTrainedConfig):\n    model_type = 'own'\n"
    (tmp_path / "own.py").write_text(code)
    fields = {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    config = Checkpoint(str(tmp_path), EngineSettings(hf_overrides={"a": 1}, trust_remote_code=True)).config
    assert (type(config).__name__, config.a, config.name_or_path) == ("Own", 1, str(tmp_path))


def test_an_override_that_cannot_take_effect_is_refused(folder):
    assert "with --hf-overrides" in refusal(folder, hf_overrides={"hidden_size": "wide"})
    edit_config(folder, model_type="mistral3", text_config={"sliding_window": 9})
    assert "keeps in its text_config" in refusal(folder, hf_overrides={"sliding_window": 3})


@pytest.mark.parametrize(
    ("rope", "message"),
    [
        ({"rope_type": "Linear"}, "unknown or missing name 'Linear'"),
        ({"factor": float("nan")}, "RoPE factor must be a number above 0, not nan"),
    ],
)
def test_a_mistyped_rope_setting_is_named(tiny, rope, message):
    assert message in refusal(tiny(), hf_overrides={"rope_scaling": LINEAR | rope})
