import pytest
from huggingface_hub import constants, snapshot_download

from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.settings import EngineSettings
from tests.engine.loading.editing import edit_config, logits_of, refusal
from tests.engine.loading.hub import REPOSITORY
from tests.engine.running import assert_same_bits, load
from tests.tiny import CHAT_TEMPLATE


@pytest.mark.parametrize(
    ("name", "revision", "context"),
    [
        (REPOSITORY, None, 512),
        (f"{REPOSITORY}@refs/pr/1", None, 99),
        (REPOSITORY, "refs/pr/1", 99),
        (f"{REPOSITORY}@refs/pr/1", "refs/pr/1", 99),
    ],
)
def test_a_revision_comes_from_the_name_or_the_flag(hub, folder, name, revision, context):
    hub.publish(folder)
    edit_config(folder, max_position_embeddings=99)
    hub.publish(folder, "refs/pr/1")
    assert load(name, revision=revision).max_model_len == context


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (f"{REPOSITORY}@a", {"revision": "b"}, "and --revision b name different revisions"),
        (REPOSITORY, {"revision": "absent"}, "has no revision 'absent'"),
        (REPOSITORY, {"tokenizer": "org/absent"}, "--tokenizer: org/absent is neither a folder nor a model"),
        ("a/b/c@main", {}, "is not a folder"),
    ],
)
def test_a_name_that_leads_nowhere_is_refused(hub, folder, name, options, message):
    hub.publish(folder)
    assert message in refusal(name, **options)


def test_a_revision_of_a_folder_gets_a_warning(folder, caplog):
    Checkpoint(str(folder), EngineSettings(revision="main"))
    assert "--revision has no effect" in caplog.text


def test_offline_a_cache_needs_only_the_files_that_are_read(hub, folder, monkeypatch):
    (folder / "LICENSE.txt").write_text("terms")
    hub.publish(folder)
    snapshot_download(REPOSITORY, ignore_patterns=["*.txt"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_bits(logits_of(load(REPOSITORY)), logits_of(load(folder)))


@pytest.mark.parametrize(
    ("cached", "message"),
    [
        (True, "has no model.safetensors in the cache, and downloading failed"),
        (False, "downloading it failed"),
    ],
)
def test_offline_what_the_cache_lacks_is_named(hub, folder, monkeypatch, cached, message):
    hub.publish(folder)
    if cached:
        snapshot_download(REPOSITORY, allow_patterns=["*.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert message in refusal(REPOSITORY)


def test_further_templates_and_weights_of_another_name_are_fetched_and_nothing_else(hub, folder):
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")
    unwanted = ["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "old/model.safetensors"]
    for name in [*unwanted, "additional_chat_templates/tool_use.jinja"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{{ tools }}")
    hub.publish(folder)
    checkpoint = Checkpoint(REPOSITORY, EngineSettings())
    assert checkpoint.tokenizer.chat_template == {"default": CHAT_TEMPLATE, "tool_use": "{{ tools }}"}
    assert [path.name for path in checkpoint.weight_files()] == ["gptq_model-4bit-128g.safetensors"]
    assert not set(unwanted) & set(hub.downloaded)


def test_of_another_tokenizers_repository_no_weights_are_fetched(hub, tiny, folder):
    hub.publish(tiny(), "refs/pr/1")
    for path in folder.glob("tokenizer*"):
        path.unlink()
    assert load(folder, tokenizer=f"{REPOSITORY}@refs/pr/1").vocabulary_size == load(tiny()).vocabulary_size
    assert "model.safetensors" not in hub.downloaded
