import dataclasses
import json
import socket
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from paceline_cli.commands import up
from paceline_cli.flags import services
from paceline_cli.main import main
from paceline_engine.errors import ModelError
from paceline_engine.settings import EngineSettings, HeadSettings
from paceline_proposer.settings import ProposerSettings
from paceline_services.settings import ServerSettings
from paceline_verifier.settings import VerifierSettings

FREE_PORTS = {"PACELINE_PORT": "0", "PACELINE_GRPC_PORT": "0", "PACELINE_METRICS_PORT": "0"}
TARGET_SHARES = {"kv_cache_share": 0.8, "gpu_memory_utilization": 0.765}
DRAFT_SHARES = {"kv_cache_share": 0.2, "gpu_memory_utilization": 0.135}


HEADS = {"e3": "eagle3", "df": "dflash", "gemma": "assistant"}


def paceline(*arguments, **variables):
    return CliRunner().invoke(main, arguments, env=FREE_PORTS | variables, catch_exceptions=False)


@pytest.fixture
def started(monkeypatch):
    """Records what the commands would run, in place of running it."""
    calls = []

    def check_pair(target, draft, settings, draft_settings):
        calls.append((target, draft, settings, draft_settings))
        if draft == "alien":
            raise ModelError("the tokenizers differ")
        size = SimpleNamespace(weight_bytes=1, weight_format="int8")
        warnings = ["a token is renamed"]
        return SimpleNamespace(target=size, draft=size, share=1, guesses=1, warnings=lambda _: warnings)

    async def run_stack(plan, supervisor):
        calls.append(plan)

    app = SimpleNamespace(run=lambda settings, server, *place: calls.append((settings, server)))
    monkeypatch.setitem(sys.modules, "paceline_gateway.app", app)
    monkeypatch.setitem(sys.modules, "paceline_verifier.app", app)
    monkeypatch.setitem(sys.modules, "paceline_proposer.app", app)
    pairing = SimpleNamespace(check_pair=check_pair, check_head=lambda *_: None)
    monkeypatch.setitem(sys.modules, "paceline_engine.loading.pairing", pairing)
    monkeypatch.setattr("paceline_cli.flags.drafts.find_method", lambda name, *_: HEADS.get(name))
    monkeypatch.setattr("paceline_cli.commands.services.configure_logging", lambda service, **options: None)
    monkeypatch.setattr(up, "run_stack", run_stack)
    monkeypatch.setattr("paceline_cli.commands.services.local_ranks", lambda tp_size, pp_size: nullcontext())
    return calls


def settings_under_up(started, *arguments, **variables):
    """The settings that the verifier and the proposer parse from the command lines that `up` gives them."""
    assert paceline(*arguments, **variables).exit_code == 0
    plan = started.pop()
    paceline("verifier", *plan.verifier)
    verifier, _ = started.pop()
    if not plan.proposer:
        return verifier, None
    paceline("proposer", *plan.proposer)
    return verifier, started.pop()[0]


@pytest.mark.parametrize(
    ("groups", "others"),
    [
        ([services.SERVER], set()),
        ([services.ENGINE], set()),
        ([services.PROPOSER], {"models", "engine"}),
        ([services.GATEWAY, services.GATEWAY_PEERS], {"poll_interval"}),
        ([services.VERIFIER, services.VERIFIER_PEERS], {"model", "engine", "head"}),
    ],
)
def test_every_setting_has_a_flag_and_every_flag_a_setting(groups, others):
    fields = {field.name for field in dataclasses.fields(groups[0].settings)}
    assert {flag.field for group in groups for flag in group.flags} == fields - others


def test_flags_that_are_not_given_leave_the_defaults(started):
    paceline("verifier", "m")
    assert started == [(VerifierSettings(model="m"), ServerSettings())]


def test_flags_take_underscores_variables_and_vllms_spellings(started):
    paceline(
        *[
            "verifier",
            "--max_model_len=2K",
            "--dtype",
            "half",
            "--threads",
            "3",
            "--kv-cache-memory-bytes",
            "1.5g",
        ],
        PACELINE_MODEL="m",
        PACELINE_THREADS="9",
        PACELINE_TRUST_REMOTE_CODE="1",
        PACELINE_PROPOSER="a:1, b:2",
    )
    engine = EngineSettings(
        max_model_len=2048,
        dtype="float16",
        threads=3,
        kv_cache_memory_bytes=1_500_000_000,
        trust_remote_code=True,
    )
    assert started[0][0] == VerifierSettings(model="m", engine=engine, proposers=("a:1", "b:2"))


@pytest.mark.parametrize(
    ("field", "alias", "name"),
    [
        ("dtype", "fp32", "float32"),
        ("kv_cache_dtype", "half", "float16"),
        ("kv_cache_dtype", "fp8_e4m3", "fp8"),
        ("quantization", "gptq_marlin", "gptq"),
        ("quantization", "awq_marlin", "awq"),
        ("quantization", "modelopt_fp4", "modelopt"),
    ],
)
def test_a_value_may_have_vllms_name_for_it(started, field, alias, name):
    paceline("verifier", "m", f"--{field}={alias}")
    assert started[0][0].engine == EngineSettings(**{field: name})


def test_an_argument_overrides_the_model_variable(started):
    paceline("proposer", "a", "b", PACELINE_MODEL="other")
    assert started[0][0] == ProposerSettings(models=("a", "b"))


def test_the_port_variables_that_kubernetes_injects_are_ignored(started, monkeypatch):
    monkeypatch.setattr("paceline_cli.commands.services.check_port", lambda *_: None)
    paceline(
        "proposer", "m", PACELINE_GRPC_PORT="tcp://127.0.0.1:1", PACELINE_METRICS_PORT="tcp://127.0.0.1:2"
    )
    assert started[0][1] == ServerSettings(grpc_port=50053, metrics_port=9103)
    paceline("gateway", "--verifier", "a:1", PACELINE_PORT="tcp://127.0.0.1:1")
    assert started[1][0].port == 8000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gateway"], "--verifier"),
        (["gateway", "--verifier", "nowhere"], "not HOST:PORT"),
        (["gateway", "--verifier", "a:1", "--api-key", ""], "a key must be"),
        (["up", "m", "--api-keys", "a,,b"], "a key must be"),
        (["verifier"], "MODEL"),
        (["verifier", "m", "--draft", "d"], "needs --proposer"),
        (["verifier", "m", "--dtype", "int3"], "not one of auto"),
        (["verifier", "m", "--max-model-len", "0"], "at least 1"),
        (["verifier", "m", "--drain-timeout", "nan"], "finite"),
        (["verifier", "m", "--hf-overrides", "{a: 1}"], "not JSON"),
        (["verifier", "m", "--hf-overrides", "[1]"], "neither a JSON object nor a readable file"),
        (["proposer"], "MODEL"),
        (["up", "a", "--model", "b"], "one target model"),
        (["up", "m", "-q", "none", "--draft-threads", "1"], "--draft-threads is for the proposer"),
        (["up", "m", "--speculative-config", "{"], "not JSON"),
        (["up", "m", "--speculative-config", '{"method": "eagle", "model": "d"}'], "eagle"),
        (["up", "m", "--speculative-config", '{"model": "d", "quantization": "fp8"}'], "quantization"),
        (["up", "m", "--speculative-config", '{"method": []}'], "use one of draft_model, eagle3"),
        (["up", "m", "--speculative-config", '{"method": "ngram", "model": "d"}'], "does not support model"),
        (["verifier", "m", "--draft-history-tokens", "5"], "no effect without --draft-history"),
        (["up", "m", "--no-draft-history", "--speculative-config", '{"method": "suffix"}'], "disagree"),
        (["up", "m", "--no-mtp", "--speculative-config", '{"method": "mtp"}'], "--no-mtp and"),
        (["up", "m", "--draft=e3", "--speculative-config", '{"method": "mtp"}'], "e3 and the target's MTP"),
        (["up", "m", "--speculative-config", '{"method": "eagle3"}'], "model must name"),
        (["up", "m", "--speculative-config", '{"method": "gemma4_mtp"}'], "model must name"),
        (["up", "m", "--speculative-config", '{"method": "dflash", "model": "e3"}'], "method is eagle3"),
        (["up", "m", "--speculative-config", '{"method": "draft_model", "model": "e3"}'], "is a head"),
        (["up", "m", "--speculative-config", '{"model": "d", "draft_tensor_parallel_size": 2}'], "must be 1"),
        (["up", "m", "--draft=e3", "--draft=df"], "choose between e3 and df"),
        (["verifier", "m", "--draft-head=e3", "--draft-head=df"], "choose between e3 and df"),
        (["up", "m", "--draft-head-method=eagle3"], "needs a head"),
        (["verifier", "m", "--draft-head="], "must name a folder"),
        (["verifier", "m", "--draft=e3"], "use --draft-head"),
        (["verifier", "m", "--no-mtp", "--draft-head-quantization=int4"], "--no-mtp leaves none"),
        (["up", "m", "--draft=e3", "--draft-revision=r"], "HEAD@REVISION"),
        (["check", "m", "e3", "--draft-dtype=half"], "--draft-dtype is for the proposer"),
        (["up", "m", "--draft-quantization=int4"], "use --draft-head-quantization"),
        (["up", "m", "--draft=e3", "--draft-quantization=gptq"], "is not for a head"),
        (["up", "m", "--draft=e3", "--draft-quantization=int4", "--draft-head-quantization=fp8"], "disagree"),
    ],
)
def test_a_command_line_that_cannot_work_is_refused_with_the_cause(started, arguments, message):
    result = paceline(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not started


@pytest.mark.parametrize(
    "command",
    [
        "up m --grpc-port",
        "verifier m --grpc-port",
        "proposer m --grpc-port",
        "up m --port",
        "gateway --verifier 127.0.0.1:1 --port",
    ],
)
def test_a_taken_port_is_reported_before_anything_starts(started, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = paceline(*command.split(), str(taken.getsockname()[1]))
    assert result.exit_code == 1
    assert f"in use. Stop what holds it, or choose another with {command.split()[-1]}" in result.stderr
    assert not started


def test_check_prints_warnings_and_exits_with_1_and_the_reason(started):
    good, bad = paceline("check", "t", "d"), paceline("check", "t", "alien")
    assert (good.exit_code, bad.exit_code) == (0, 1)
    assert "renamed" in good.stderr
    assert bad.stderr == "Error: the tokenizers differ\n"


def test_up_alone_serves_the_default_pair_from_one_kv_budget(started):
    verifier, proposer = settings_under_up(started, "up")
    assert verifier == VerifierSettings(model=up.DEFAULT_TARGET, engine=EngineSettings(**TARGET_SHARES))
    assert proposer == ProposerSettings(models=(up.DEFAULT_DRAFT,), engine=EngineSettings(**DRAFT_SHARES))


@pytest.mark.parametrize(
    ("line", "shares"),
    [
        ("--gpu-memory-utilization 0.6", [0.51, 0.09]),
        ("--device cuda --draft-gpu-memory-utilization 0.3", [0.6, 0.3]),
        ("--device cuda:0 --draft-device cuda:1", [0.9, 0.9]),
        ("--device cuda:1 -pp 2 --draft-device cuda:2", [0.765, 0.135]),
        ("--draft-device cpu", [0.9, 0.9]),
    ],
)
def test_up_divides_a_gpu_that_both_models_share(started, line, shares):
    services = settings_under_up(started, "up", *line.split())
    assert [each.engine.gpu_memory_utilization for each in services] == shares


def test_up_with_only_a_model_has_no_proposer(started):
    assert settings_under_up(started, "up", "m") == (VerifierSettings(model="m"), None)


def test_up_hands_each_service_its_own_flags(started):
    verifier, proposer = settings_under_up(
        started,
        *["up", "m", "--draft", "a", "--draft", "b", "--dtype", "bf16", "--draft-threads", "1"],
        *["--chat-template", "-- {{ x }}\n", "--download-dir", "some folder"],
        PACELINE_DRAFT_MAX_MODEL_LEN="64",
    )
    assert verifier.chat_template == "-- {{ x }}\n"
    assert verifier.engine == EngineSettings(dtype="bfloat16", download_dir="some folder", **TARGET_SHARES)
    assert proposer.models == ("a", "b")
    assert proposer.engine == EngineSettings(
        threads=1, max_model_len=64, download_dir="some folder", **DRAFT_SHARES
    )


def test_the_check_under_up_runs_no_code_of_an_untrusted_draft(started):
    paceline("up", "m", "--draft", "d", "--trust-remote-code", "--no-draft-trust-remote-code")
    paceline("check", *started.pop().check)
    assert started == [("m", "d", EngineSettings(trust_remote_code=True), EngineSettings())]


def test_up_allows_pickles_for_both_models(started):
    services = settings_under_up(started, "up", "m", "--draft", "d", "--load-format", "pt")
    assert [each.engine.load_format for each in services] == ["pt", "pt"]


def test_a_revision_a_tokenizer_and_overrides_describe_one_model_in_its_service_and_in_the_check(started):
    line = ["up", "m", "--draft", "d", "--revision", "refs/pr/1", "--hf-overrides", '{"a": {"b": null}}']
    line += ["--draft-tokenizer", "t", "--draft-hf-overrides", '{"c": true}']
    target = {"revision": "refs/pr/1", "hf_overrides": {"a": {"b": None}}}
    draft = {"tokenizer": "t", "hf_overrides": {"c": True}}
    verifier, proposer = settings_under_up(started, *line)
    assert verifier.engine == EngineSettings(**target, **TARGET_SHARES)
    assert proposer.engine == EngineSettings(**draft, **DRAFT_SHARES)
    paceline(*line)
    paceline("check", *started.pop().check)
    assert started == [("m", "d", EngineSettings(**target), EngineSettings(**draft))]


def test_check_shares_the_download_folder_and_trust_but_not_a_revision(started):
    paceline("check", "m", "d", "--download-dir", "f", "--trust-remote-code", "--revision", "r")
    assert started[0][3] == EngineSettings(download_dir="f", trust_remote_code=True)


def test_a_vllm_command_line_works_with_one_warning(started):
    config = '{"model": "d", "num_speculative_tokens": 3}'
    arguments = [
        "serve",
        "--model",
        "m",
        "--speculative_config",
        config,
        "--enforce-eager",
        "--swap-space",
        "0",
    ]
    verifier, proposer = settings_under_up(started, *arguments)
    assert (verifier.model, verifier.num_speculative_tokens, proposer.models) == ("m", 3, ("d",))
    (warning,) = paceline(*arguments).stderr.splitlines()
    assert warning.endswith(": --swap-space")
    assert verifier.engine.enforce_eager
    assert proposer.engine.enforce_eager


def test_up_checks_the_pair_as_it_will_be_served(started):
    paceline("up", "m", "--draft", "d", "-q", "int4", "--draft-dtype", "half", "--translate-drafts")
    expected = ["--quantization=int4", "--draft-dtype=float16", "--translate-drafts", "--", "m", "d"]
    assert started.pop().check == expected


def test_vllms_methods_without_a_model_turn_on_lookup_and_history(started):
    ngram = '{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}'
    result = paceline("up", "m", "--speculative-config", ngram)
    assert result.stderr.endswith(": prompt_lookup_max in --speculative-config\n")
    assert started.pop().verifier == ["--num-speculative-tokens=5", "--prompt-lookup", "--", "m"]
    paceline("up", "--speculative-config", '{"method": "suffix"}')
    plan = started.pop()
    assert "--draft-history" in plan.verifier
    assert not plan.proposer


@pytest.mark.parametrize(
    ("line", "head", "models"),
    [
        ("m --draft e3", {"checkpoint": "e3"}, None),
        ("--draft e3", {"checkpoint": "e3"}, None),
        ("--draft-head any --no-mtp", {"checkpoint": "any", "mtp": "off"}, None),
        ("m --draft d --draft df --draft-head df", {"checkpoint": "df"}, ("d",)),
        ("--no-mtp", {"mtp": "off"}, (up.DEFAULT_DRAFT,)),
        ("m --draft-head-quantization int4", {"mtp": "on", "quantization": "int4"}, None),
        ("m --draft e3 --draft-quantization int4", {"checkpoint": "e3", "quantization": "int4"}, None),
        ("m --draft e3 --draft d --draft-quantization gptq", {"checkpoint": "e3"}, ("d",)),
        ("m --draft d --draft-quantization int4", {}, ("d",)),
    ],
)
def test_up_gives_a_head_to_the_verifier_and_only_models_to_a_proposer(started, line, head, models):
    verifier, proposer = settings_under_up(started, "up", *line.split())
    assert verifier.head == HeadSettings(**head)
    assert (proposer and proposer.models) == models
    assert verifier.engine == EngineSettings(**TARGET_SHARES if models else {})


@pytest.mark.parametrize(
    ("config", "head"),
    [
        ({"method": "mtp"}, {"mtp": "on"}),
        ({"method": "qwen3_5_mtp", "model": "m"}, {"mtp": "on"}),
        ({"method": "mtp", "model": "gemma"}, {"checkpoint": "gemma", "method": "assistant"}),
        ({"method": "dflash", "model": "any"}, {"checkpoint": "any", "method": "dflash"}),
        ({"model": "e3", "draft_tensor_parallel_size": 1}, {"checkpoint": "e3"}),
    ],
)
def test_vllms_methods_choose_a_head(started, config, head):
    verifier, proposer = settings_under_up(started, "up", "m", "--speculative-config", json.dumps(config))
    assert (verifier.head, proposer) == (HeadSettings(**head), None)


def test_up_checks_a_head_that_is_named(started):
    paceline("up", "m", "--draft", "e3", "-q", "int8")
    assert started.pop().check == ["--quantization=int8", "--draft-head=e3", "--", "m"]


def test_a_heads_flags_can_be_variables(started):
    variables = {"DRAFT_HEAD": "e3", "MTP": "0", "DRAFT_HEAD_QUANTIZATION": "none"}
    paceline("verifier", "m", **{f"PACELINE_{name}": value for name, value in variables.items()})
    assert started[0][0].head == HeadSettings(checkpoint="e3", mtp="off", quantization="none")


@pytest.mark.parametrize("line", ["proposer d e3", "verifier m --proposer 127.0.0.1:1 --draft e3"])
def test_a_head_in_place_of_a_proposers_draft_is_sent_to_the_verifiers_flag(started, line):
    result = paceline(*line.split())
    assert (result.exit_code, started) == (1, [])
    assert "--draft-head e3" in result.stderr


def test_a_verifier_of_a_folder_does_not_look_its_drafts_up_on_the_hub(started, tmp_path):
    assert paceline("verifier", str(tmp_path), "--proposer=127.0.0.1:1", "--draft=e3").exit_code == 0


def test_the_command_line_and_the_gateway_import_no_model_library():
    libraries = {"huggingface_hub", "numpy", "tokenizers", "torch", "transformers"}
    code = f"import sys, paceline_cli.main, paceline_gateway.app; print([*{libraries} & sys.modules.keys()])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
