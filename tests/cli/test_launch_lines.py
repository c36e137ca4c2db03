"""Command lines that were written for vLLM or llama.cpp."""

import shlex
import sys

import pytest

from paceline_cli.flags.drafts import UNDER_UP
from paceline_engine.errors import ModelError
from paceline_engine.settings import HeadSettings
from tests.cli.test_flags import paceline, settings_under_up, started  # noqa: F401


@pytest.fixture
def under_up(started):  # noqa: F811
    return lambda line: settings_under_up(started, *shlex.split(line))


@pytest.fixture
def calls(started):  # noqa: F811
    return started


def test_a_line_in_the_style_of_vllms_recipes_starts_with_one_warning(under_up):
    line = """run m -tp 2 --enable-expert-parallel --enable-auto-tool-choice --tool-call-parser qwen3_coder
        --reasoning-parser qwen3 --limit-mm-per-prompt.video 0 -cc.pass_config.fuse=True -O3 -dp 1
        --cudagraph-capture-sizes 1 2 4 --no-enable-chunked-prefill --max-model-len -1 --load-format mistral
        --speculative-config.method mtp --speculative-config.num_speculative_tokens=2
        --hf-overrides '{"a": 1, "text_config": {"b": 2}}' --hf-overrides.text_config.size 5
        --served-model-name one two three"""
    verifier, _ = under_up(line)
    assert (verifier.tensor_parallel_size, verifier.tool_call_parser) == (2, "qwen3_coder")
    assert (verifier.head, verifier.num_speculative_tokens) == (HeadSettings(mtp="on"), 2)
    assert verifier.engine.hf_overrides == {"a": 1, "text_config": {"b": 2, "size": 5}}
    assert (verifier.model, verifier.served_model_name, verifier.served_model_aliases) == (
        "m",
        "one",
        ("two", "three"),
    )
    (warning,) = paceline(*shlex.split(line)).stderr.splitlines()
    assert warning.endswith(
        ": --enable-expert-parallel, --enable-auto-tool-choice, --reasoning-parser, --limit-mm-per-prompt, "
        "-cc, -O3, "
        "-dp, --cudagraph-capture-sizes, --no-enable-chunked-prefill, "
        "--max-model-len -1, --load-format mistral"
    )


def test_a_line_for_llama_server_starts(under_up):
    verifier, proposer = under_up(
        "serve -hf org/m-GGUF -md d.gguf -c 8192 -ngl 99 -fa --jinja -np 4 -t 3 -a one,two "
        "--temp .6 --top-k 20 --draft-max 8 -ctk f16 --reasoning-budget 0"
    )
    assert (verifier.model, proposer.models, verifier.served_model_aliases) == (
        "org/m-GGUF:latest",
        ("d.gguf",),
        ("two",),
    )
    assert (verifier.engine.max_model_len, verifier.engine.max_num_seqs, verifier.engine.threads) == (
        8192,
        4,
        3,
    )
    assert verifier.override_generation_config == {"temperature": 0.6, "top_k": 20}
    assert verifier.default_chat_template_kwargs["enable_thinking"] is False


@pytest.mark.parametrize(
    "line",
    [
        "--served-model-name one m",
        "--enable-auto-tool-choice m --served-model-name one",
        "--swap-space 4 -qint4 --served-model-name=one -- m",
        "--served-model-name one --model m",
    ],
)
def test_the_model_may_stand_anywhere(under_up, line):
    verifier, _ = under_up(f"up {line}")
    assert (verifier.model, verifier.served_model_name, verifier.served_model_aliases) == ("m", "one", ())


def test_all_of_a_lines_faults_are_reported_at_once_each_with_what_to_do(calls):
    line = "serve m --enable-lora -dp 4 --dtype int3 --max-model-lenn 5 --nonsense "
    line += "--tool-call-parser kimi_k2 -ctk q8_0"
    result = paceline(*line.split())
    assert (result.exit_code, calls) == (2, [])
    for expected in (
        "7 faults",
        "--enable-lora is not supported: merge the adapter",
        "-dp is not supported: start a `paceline verifier` for each replica",
        "'int3' is not one of auto",
        "--max-model-lenn. Did you mean --max-model-len?",
        "No such option: --nonsense\n",
        "'kimi_k2' is not one of deepseek",
        "-ctk is not supported: use --kv-cache-dtype fp8",
    ):
        assert expected in result.stderr


def test_a_gateway_takes_several_keys_and_origins(calls):
    for origins in ('["https://A.test/", "*"]', "https://a.test, *"):
        paceline("gateway", "--verifier", "a:1", "--api-key", "k1", "k2", "--allowed-origins", origins)
        assert (calls[-1][0].api_keys, calls[-1][0].allowed_origins) == (
            ("k1", "k2"),
            ("https://a.test", "*"),
        )
    assert "neither * nor an origin" in paceline("up", "m", "--allowed-origins", "a.test").stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_flags_that_the_command_line_overrides(under_up, calls, tmp_path, encoding):
    (tmp_path / "c.yaml").write_text(
        "model: other\nmax_model_len: 2K\nthreads: 9\nenable-prefix-caching: false\nenforce-eager: true\n"
        "speculate-ahead: off\nserved-model-name: [one, two]\nhf-overrides: {size: 5}\n"
        "async-scheduling: true\napi-key: 0123\nrevision:\n",
        encoding,
        newline="\r\n",
    )
    verifier, _ = under_up(f"serve m --config {tmp_path}/c.yaml --threads 3")
    engine = verifier.engine
    assert (verifier.model, verifier.speculate_ahead, verifier.served_model_aliases) == ("m", "off", ("two",))
    assert (engine.max_model_len, engine.threads, engine.hf_overrides) == (2048, 3, {"size": 5})
    assert (engine.enable_prefix_caching, engine.enforce_eager) == (False, True)
    paceline("serve", PACELINE_CONFIG=str(tmp_path / "c.yaml"))
    assert (calls[-1].verifier[-1], calls[-1].api.api_keys) == ("other", ("0123",))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: [", "line 1"),
        ("- a", "must map flags"),
        ("enforce-eager: maybe", "true or false"),
        (None, "No such file"),
    ],
)
def test_a_bad_config_file_is_refused_with_the_cause(calls, tmp_path, text, cause):
    if text:
        (tmp_path / "c.yaml").write_text(text)
    result = paceline("up", "m", "--config", str(tmp_path / "c.yaml"))
    assert (result.exit_code, cause in result.stderr) == (2, True)


def test_under_up_a_proposers_error_names_the_draft_flag(calls, monkeypatch):
    def fail(*_):
        raise ModelError("raise --kv-cache-memory-bytes, or lower --max-model-len")

    monkeypatch.setattr(sys.modules["paceline_proposer.app"], "run", fail)
    assert "raise --kv-cache-memory-bytes," in paceline("proposer", "d").stderr
    expected = "raise --draft-kv-cache-memory-bytes, or lower --draft-max-model-len"
    assert expected in paceline("proposer", "d", **{UNDER_UP: "1"}).stderr


def test_a_model_never_becomes_a_key_and_a_key_is_never_dropped_or_shown(calls, tmp_path):
    def refusal(line, config=""):
        (tmp_path / "c.yaml").write_text(config)
        result = paceline(*line.split(), "--config", str(tmp_path / "c.yaml"))
        assert (result.exit_code, calls, "s3cret" in result.stderr) == (2, [], False)
        return result.stderr

    assert "put MODEL first" in refusal("serve --api-key s3cret m --served-model-name a b")
    assert "put MODEL first" in refusal("serve --api-key s3cret m", "model: other")
    for config in ("api-key:", "api-key: #s3cret", "api_key_file: []"):
        assert "has no value" in refusal("serve m", config)
    assert "line 1, column 10" in refusal("serve m", "api-key: *s3cret")


def test_arguments_between_flags_keep_their_order(calls):
    paceline("proposer", "--threads", "4", "a", "b", "--enforce-eager", "c")
    assert calls[0][0].models == ("a", "b", "c")


def test_a_word_that_overrides_the_models_variable_is_pointed_out(calls, monkeypatch):
    monkeypatch.setenv("PACELINE_MODEL", "m")
    assert "in place of PACELINE_MODEL" in paceline("verifier", "--served-model-name", "a", "b").stderr


def test_a_verifier_says_what_takes_the_place_of_a_speculative_config():
    said = paceline("verifier", "m", "--speculative-config", "{}", "--temp", "hot").stderr
    assert ("--draft-head" in said, "--temp hot is not supported: it must be a number" in said) == (
        True,
        True,
    )
