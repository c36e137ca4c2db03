import json
import shutil

import pytest
from click.testing import CliRunner

from paceline_cli.main import main
from tests.heads.cases import RECORDED
from tests.published import save_published
from tests.tiny import byte_tokenizer


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    shutil.copy(RECORDED / "target" / "config.json", folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def check(monkeypatch):
    monkeypatch.setattr("paceline_cli.commands.services.configure_logging", lambda service: None)

    def run(*arguments):
        line = ["check", *map(str, arguments), "--device=cpu"]
        return CliRunner().invoke(main, line, catch_exceptions=False)

    return run


@pytest.fixture
def head(tmp_path):
    """A recorded head's config with changes, and no weights."""

    def saved(name, encoding="utf-8", **changes):
        fields = json.loads((RECORDED / name / "config.json").read_bytes())
        (folder := tmp_path / name).mkdir()
        (folder / "config.json").write_text(json.dumps(fields | changes), encoding)
        return folder

    return saved


def test_each_head_is_judged_from_its_config_alone(check, target, head):
    result = check(target, head("eagle3-speculators"), head("dflash"), "--draft-quantization=int8")
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout.count("is a draft head, and is compatible") == 2
    assert "A draft step reads 20.6 kB of weights (int8)" in result.stdout
    assert "A draft step, which guesses 5 tokens, reads" in result.stdout


def test_a_block_heads_size_is_judged_for_each_guess(check, target, head):
    large = {"intermediate_size": 512}
    result = check(target, head("dflash", **large), "--draft-quantization=int8")
    assert "times the target's" in result.stdout
    assert "too large" not in result.stderr
    assert "too large" in check(target, head("eagle3-specforge", **large), "--draft-quantization=none").stderr


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("dflash", {"hidden_size": 64}, "a hidden size of 64, and this one has 32"),
        ("dflash", {"dflash_config": {"target_layer_ids": "0,3"}}, 'target_layer_ids = "0,3", which must be'),
        ("dflash", {"dflash_config": []}, "dflash_config = [], which must be an object"),
        ("eagle3-speculators", {"fc_norm": "false"}, 'fc_norm = "false", which must be true or false'),
        ("eagle3-specforge", {"draft_vocab_size": "96"}, 'draft_vocab_size = "96", which must be a whole'),
        ("eagle3-specforge", {"architectures": ["Qwen3DSparkModel"]}, "its method is dspark"),
        ("eagle3-specforge", {"encoding": "utf-8-sig"}, "byte-order mark"),
    ],
)
def test_a_head_that_cannot_work_is_refused_with_the_cause(check, target, head, name, changes, cause):
    result = check(target, head(name, **changes))
    assert result.exit_code == 1
    assert "cannot use the draft head" in result.stderr
    assert cause in result.stderr


def test_a_head_in_the_targets_place_is_named_as_a_head(check, target, head):
    assert "is a draft head, not a whole model" in check(head("eagle3-speculators"), target).stderr


def test_a_targets_own_head_is_mentioned(check, target, tmp_path):
    with_head = save_published(tmp_path, "glm4-moe")[0], '--hf-overrides={"num_nextn_predict_layers": 1}'
    assert "has an MTP head" in check(*with_head).stdout
    assert "without an MTP head" in check(*with_head, "--no-mtp").stdout
    assert check(target, "--mtp").exit_code == 1
