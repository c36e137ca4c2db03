import shutil

import pytest

from paceline_engine.errors import ModelError
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.settings import EngineSettings
from paceline_verifier.inputs.defaults import Defaults, read_defaults
from tests.stack.prompts import EOS, TOKENIZER


@pytest.fixture(scope="module")
def checkpoint(tiny):
    return Checkpoint(tiny(), EngineSettings())


def given(checkpoint, folder, text, encoding="utf-8"):
    (folder / "generation_config.json").write_text(text, encoding=encoding)
    return read_defaults(checkpoint, str(folder))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_generation_config_sets_defaults_and_adds_to_the_models_eos(checkpoint, tmp_path, encoding):
    text = '{\r\n"temperature": 0.5, "top_k": 20.0, "top_p": null, "eos_token_id": [7, 9]}'
    assert given(checkpoint, tmp_path, text, encoding) == Defaults(
        0.5, 20, 1, {7, 9, EOS}, TOKENIZER.bos_token_id
    )


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{\n"top_k": 1,\n}', "line [23]: not JSON"),
        ("[]", "one JSON object"),
        ('{"temperature": "0.7"}', "temperature must be a number of at least 0, not '0.7'"),
        ('{"temperature": NaN}', "temperature must be"),
        ('{"temperature": true}', "temperature must be"),
        ('{"temperature": 1' + "0" * 400 + "}", "temperature must be"),
        ('{"top_p": 0}', "top_p must be a number above 0 and at most 1"),
        ('{"top_k": 0.9}', "top_k must be a whole number"),
        ('{"eos_token_id": "</s>"}', "eos_token_id must be"),
    ],
    ids=lambda text: text[:25],
)
def test_a_bad_generation_config_is_refused_with_its_path_and_the_cause(checkpoint, tmp_path, text, problem):
    with pytest.raises(ModelError, match=f"generation_config.json.*{problem}"):
        given(checkpoint, tmp_path, text)


def test_a_fault_in_the_models_own_file_is_not_blamed_on_the_given_one(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": "2"}')
    with pytest.raises(ModelError, match=r"model/generation_config\.json: eos_token_id"):
        given(Checkpoint(str(folder), EngineSettings()), tmp_path, "{}")


def test_options_that_have_no_effect_get_a_warning(checkpoint, tmp_path, caplog):
    given(checkpoint, tmp_path, '{"temprature": 0, "num_beams": 2, "pad_token_id": 0, "min_p": null}')
    (record,) = caplog.records
    assert record.getMessage().endswith(": num_beams, temprature")
