import json

import pytest

from paceline_engine.errors import ModelError
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.settings import EngineSettings
from tests.engine.loading.editing import refusal

SHARDS = ["q-00001-of-00002.safetensors", "q-00002-of-00002.safetensors"]
BOTH = ["model.safetensors", "pytorch_model.bin"]
CHOOSING_B = {"hf_overrides": {"transformers_weights": "b.safetensors"}}


def chosen(folder, names, **options):
    (folder / "model.safetensors").unlink()
    for name in names:
        (folder / name).write_text(json.dumps({"weight_map": dict(enumerate(SHARDS))}))
    return [path.name for path in Checkpoint(str(folder), EngineSettings(**options)).weight_files()]


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (["model.safetensors", "other.safetensors"], {}, ["model.safetensors"]),
        (["awq.safetensors", "adapter_model.safetensors", "awq.bin"], {}, ["awq.safetensors"]),
        (SHARDS, {}, SHARDS),
        ([*SHARDS, "q.safetensors.index.json", "extra.safetensors"], {}, SHARDS),
        (["a.safetensors", "b.safetensors"], CHOOSING_B, ["b.safetensors"]),
        (BOTH, {}, ["model.safetensors"]),
        (BOTH, {"load_format": "pt"}, ["pytorch_model.bin"]),
        (["model.safetensors"], {"load_format": "pt"}, ["model.safetensors"]),
        (["gptq_model-4bit.bin", "training_args.bin"], {"load_format": "pt"}, ["gptq_model-4bit.bin"]),
    ],
)
def test_the_one_set_of_weights_is_found_under_any_name(folder, names, options, expected):
    assert chosen(folder, names, **options) == expected


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["a.safetensors", "b.safetensors"], {}, "several sets of weights: a.safetensors, b.safetensors"),
        (["a.safetensors"], CHOOSING_B, "has no b.safetensors"),
        (["a.bin"], {}, "--load-format pt"),
        (["a.bin"], {"hf_overrides": {"transformers_weights": "a.bin"}}, "not a .safetensors file"),
        (["adapter_config.json", "adapter_model.safetensors"], {}, "is a LoRA or other PEFT adapter"),
    ],
)
def test_files_that_are_not_one_set_of_weights_are_refused(folder, names, options, message):
    with pytest.raises(ModelError, match=message):
        chosen(folder, names, **options)


@pytest.mark.parametrize(("text", "message"), [("{", "cannot read the file"), ("[]", "has no weight_map")])
def test_a_damaged_index_is_named(folder, text, message):
    (folder / "model.safetensors.index.json").write_text(text)
    assert message in (error := refusal(folder))
    assert "model.safetensors.index.json" in error


def test_an_adapters_folder_is_told_to_be_merged(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "adapter, not a whole model. Merge it" in refusal(tmp_path)
