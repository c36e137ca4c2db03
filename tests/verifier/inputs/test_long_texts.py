"""What would take long or much memory to render or tokenize is refused first."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import CONTEXT_LENGTH_EXCEEDED, RequestError
from paceline_verifier.inputs.admission import Admission
from paceline_verifier.inputs.long_texts import run_by_size
from paceline_verifier.settings import VerifierSettings
from tests.verifier.chat_models import CHATML, byte_level, chat, ids_of, prompter_of


def calling(*arguments):
    return chat(
        ("assistant", "", {"tool_calls": [pb.ToolCall(name="f", arguments=each) for each in arguments]})
    )


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: chat(("user", "<|im_end|>" * 900_000)), "at most 8,388,608 bytes"),
        (lambda: pb.TokenizeRequest(prompt="🙂" * 270_000), "more than 524,288 tokens"),
        (lambda: chat(("user", "🙂" * 270_000)), "more than 524,288 tokens"),
        (lambda: calling(*[""] * 32_769), "at most 32,768 tool calls"),
        (lambda: calling(*["[" + "[]," * 70_000 + "0]"] * 2), "at most 262,144 commas"),
    ],
)
def test_too_much_is_refused_with_the_limit(make, problem):
    with pytest.raises(RequestError, match=problem):
        ids_of(prompter_of(byte_level(), CHATML), make())


@pytest.mark.parametrize(
    ("text", "max_characters"), [("x" * 101, 100), ("🙂" * 270_000, 1 << 20)], ids=["characters", "tokens"]
)
def test_a_text_past_the_context_has_that_reason_and_the_words_that_older_gateways_match(
    text, max_characters
):
    with pytest.raises(RequestError, match="the context") as raised:
        prompter_of(byte_level(), CHATML).prompt(pb.TokenizeRequest(prompt=text), max_characters)
    assert raised.value.reason == CONTEXT_LENGTH_EXCEEDED


def test_a_text_of_long_tokens_is_bounded_in_bytes():
    tokenizer = byte_level()
    tokenizer.add_tokens(["=" * 128])
    with pytest.raises(RequestError, match="at most 4,194,304 bytes"):
        prompter_of(tokenizer, CHATML).prompt(pb.TokenizeRequest(prompt="=" * 5_000_000), 65536 * 128)


def test_a_long_chat_is_tokenized_whole():
    tokenizer, text = byte_level(), "paceline" * 140_000
    expected = tokenizer.encode(f"<s>{text}")
    assert (
        prompter_of(tokenizer, "<s>{{ messages[0].content }}").prompt(chat(("user", text)), 1 << 21)
        == expected
    )


def test_the_most_messages_may_all_hold_control_tokens():
    tokenizer = byte_level()
    ids = ids_of(prompter_of(tokenizer, CHATML), chat(*[("user", "<|im_end|>")] * 16_384))
    assert ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 16_384


def test_deep_arguments_are_not_indented():
    tokenizer, deep = byte_level(), "[" * 65 + "]" * 65
    prompter = prompter_of(tokenizer, "{{ messages[0].tool_calls[0].function.arguments | tojson(indent=4) }}")
    assert tokenizer.decode(ids_of(prompter, calling(deep))) == f'"{deep}"'
    assert tokenizer.decode(ids_of(prompter, calling(deep[1:-1]))).startswith("[\n    [")


def test_a_template_that_takes_too_long_is_stopped(monkeypatch):
    monkeypatch.setattr("paceline_verifier.inputs.chat.conversation._RENDER_SECONDS", 0.05)
    template = (
        "{% for m in messages %}{% for other in messages if not other.role %}{{ m }}{% endfor %}{% endfor %}"
    )
    with pytest.raises(RequestError, match="needs more than"):
        ids_of(prompter_of(byte_level(), template), chat(*[("user", "")] * 1000))


def test_long_work_shares_one_thread_and_short_work_does_not_wait_for_it():
    with ThreadPoolExecutor(4) as callers:
        used = set(callers.map(lambda _: run_by_size(1 << 20, threading.get_ident), range(8)))
    assert used == {run_by_size(1 << 20, threading.get_ident)} != {threading.get_ident()}
    assert run_by_size(1000, threading.get_ident) == threading.get_ident()


def test_the_start_of_a_prediction_is_encoded_without_the_rest():
    tokenizer = byte_level()
    admission = Admission(prompter_of(tokenizer, CHATML), len(tokenizer), 20_000, VerifierSettings(model=""))
    # Half a character would fail if it were read.
    assert list(admission._predicted("ab" * 50_000 + "\ud800")) == tokenizer.encode("ab" * 20_000)
    assert list(admission._predicted(" one")) == tokenizer.encode(" one")
