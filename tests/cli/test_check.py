import pytest
from click.testing import CliRunner

from paceline_cli.main import main
from tests.stack.models import swapped
from tests.trained_tokenizers import trained


@pytest.fixture
def check(monkeypatch):
    monkeypatch.setattr("paceline_cli.commands.services.configure_logging", lambda service: None)
    flags = ["--device=cpu", "--draft-device=cpu", "--draft-quantization=none"]
    return lambda *arguments: CliRunner().invoke(main, ["check", *arguments, *flags], catch_exceptions=False)


def test_a_draft_that_is_too_large_is_compatible_with_a_warning(check, tiny):
    small, large = tiny(), tiny(num_hidden_layers=12)
    good, bad = check(large, small), check(small, large)
    assert (good.exit_code, bad.exit_code) == (0, 0)
    assert good.stdout.startswith(f"{small} is compatible with {large}.\n")
    assert "% of the target's" in good.stdout
    assert "Warning" not in good.stderr
    assert "times the target's" in bad.stdout
    assert f"Warning: the draft {large} is too large, and cannot pay" in bad.stderr


def test_quantising_the_target_can_make_its_draft_too_large(check, tiny):
    result = check(tiny(num_hidden_layers=12), tiny(), "-q", "int4")
    assert "(int4)." in result.stdout
    assert "is too large" in result.stderr


def test_another_tokenizer_passes_only_with_translation(check, tiny):
    pair = tiny(), tiny(tokenizer=trained("bytes"))
    refused, translated = check(*pair), check(*pair, "--translate-drafts")
    assert (refused.exit_code, translated.exit_code) == (1, 0)
    assert "drafts will be translated" in translated.stderr


def test_a_tokenizer_whose_tokens_are_not_bytes_is_refused_even_with_translation(check, tiny):
    draft = tiny(tokenizer=swapped())
    result = check(tiny(), draft, "--translate-drafts")
    assert result.exit_code == 1
    assert f"cannot translate drafts: the tokenizer of {draft}" in result.stderr


@pytest.mark.parametrize(
    "command",
    [
        ["check", "target"],
        ["proposer"],
        ["up", "target", "--draft"],
        ["verifier", "target", "--proposer=127.0.0.1:1", "--draft"],
        ["verifier", "target", "--draft-head"],
    ],
)
def test_a_draft_named_like_a_built_in_source_is_refused_before_anything_loads(command):
    result = CliRunner().invoke(main, [*command, "lookup"], catch_exceptions=False)
    assert result.exit_code == 1
    assert "'lookup' has the name of a built-in source; if it is a folder, call it ./lookup" in result.stderr
