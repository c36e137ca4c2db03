import asyncio
import os
import pty
import sys

import pytest
from click.testing import CliRunner

from paceline.v1 import generation_pb2 as pb
from paceline_cli.main import main
from tests.client.recorder import recording
from tests.gateway.fake_verifier import FakeVerifier, gateway_over
from tests.services.eventually import eventually
from tests.stack.harness import serve
from tests.stack.models import endless

SPANS = [
    pb.TextSpan(text="a"),
    pb.TextSpan(text="\x1b[2J", source="small\x07"),
    pb.TextSpan(text="c", source="lookup"),
]
THOUGHTFUL = [
    pb.Choice(reasoning="hm\x1b[H", token_ids=[0]),
    pb.Choice(text="a\x1b[2Jc", token_ids=[1, 2, 3], spans=SPANS),
]


def chat(address, typed, *flags):
    return CliRunner().invoke(
        main, ["chat", "--address", address, *flags], input=typed, catch_exceptions=False
    )


def turns(request):
    return [(message.role, message.content) for message in request.chat.messages]


def test_each_piped_line_is_a_turn_until_clear_or_exit():
    with recording() as server:
        result = chat(server.address, "\ufeffa\r\n\r\nb\n/clear\nc\n/exit\nd\n", "--system=s")
    assert (result.exit_code, result.stdout) == (0, "hello\n" * 3)
    assert [turns(request) for request in server.requests] == [
        [("system", "s"), ("user", "a")],
        [("system", "s"), ("user", "a"), ("assistant", "hello"), ("user", "b")],
        [("system", "s"), ("user", "c")],
    ]


def test_a_pipe_gets_the_answer_alone_and_no_colour():
    with recording(*THOUGHTFUL) as server:
        result = chat(server.address, "hi")
    assert result.stdout == "a\\x1b[2Jc\n"
    assert result.stderr.startswith("hm\\x1b[H\n[4 tokens")
    assert "\x1b" not in result.output


def test_colour_marks_sources_and_reasoning_and_is_the_only_control_sequence():
    with recording(*THOUGHTFUL) as server:
        result = chat(server.address, "hi", "--color")
    assert server.requests[0].speculation.return_spans
    assert result.stdout == "a\x1b[32m\\x1b[2J\x1b[0m\x1b[36mc\x1b[0m\n"
    assert result.stderr.startswith("\x1b[2mhm\\x1b[H\x1b[0m\n")
    assert "the target, \x1b[32msmall\\x07\x1b[0m, \x1b[36mlookup" in result.stderr


def test_flags_become_options(tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text('{"type":\r\n"object"}', encoding="utf-16")
    flags = ["--min-p=0", "--logit-bias=5=-2", "--stop-token-id=0", "--ignore-eos", f"--json-schema={schema}"]
    with recording() as server:
        chat(server.address, "hi", *flags)
    (request,) = server.requests
    assert request.sampling == pb.SamplingOptions(
        min_p=0, logit_bias={5: -2}, stop_token_ids=[0], ignore_eos=True
    )
    assert request.structured_output.json_schema == '{"type": "object"}'


@pytest.mark.parametrize(
    ("template", "flags", "message"),
    [
        (False, [], "tiny has no chat template"),
        (True, ["--model=other"], "the served models are: tiny"),
        (True, ["--json-schema={"], "is not JSON"),
        (True, ["--json-schema=absent.json"], "nor a readable file"),
        (True, ["--logit-bias=cat"], "such as 504=-2.5"),
        (True, ["--regex=a", "--choice=b"], "takes one form"),
    ],
)
async def test_what_cannot_work_is_explained(template, flags, message):
    async with gateway_over(FakeVerifier(has_chat_template=template)) as stack:
        result = await asyncio.to_thread(chat, stack.gateway.address, "hi", *flags)
    assert result.exit_code != 0
    assert message in result.stderr


async def test_a_conversation_that_outgrows_the_context_is_told_so(tiny):
    async with serve(tiny(tokenizer=endless(), max_position_embeddings=48)) as stack:
        result = await asyncio.to_thread(chat, stack.gateway.address, "one\ntwo\n", "--temperature=0")
    assert result.exit_code == 1
    assert "the context of 48 tokens is full" in result.stderr
    assert "no room in the model's context of 48. Type /clear" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("no_color", ["", "1"])
async def test_on_a_terminal_lines_are_edited_ctrl_c_interrupts_and_ctrl_d_ends(no_color):
    fake = FakeVerifier(has_chat_template=True)
    fake.pause_after = 1
    screen = bytearray()
    keyboard, terminal = pty.openpty()
    asyncio.get_running_loop().add_reader(keyboard, lambda: screen.extend(os.read(keyboard, 4096)))
    # Ctrl-C sends SIGINT only on a controlling terminal, and a background job starts with SIGINT ignored.
    program = (
        "import os, signal; os.login_tty(os.dup(0)); "
        "signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from paceline_cli.main import main; main()"
    )

    async def press(keys, after, times):
        await eventually(lambda: screen.count(after) >= times)
        os.write(keyboard, keys)

    async with gateway_over(fake) as stack:
        process = await asyncio.create_subprocess_exec(
            *[sys.executable, "-c", program, "chat", "--address", stack.gateway.address],
            stdin=terminal,
            env=os.environ | {"TERM": "xterm", "NO_COLOR": no_color},
        )
        try:
            await press(b"i\x01h\r", b">>> ", 1)
            await press(b"\x03", b"one", 1)
            await eventually(lambda: fake.open_calls == 0)
            fake.pause_after = None
            await press(b"more\r", b">>> ", 2)
            await press(b"\x04", b">>> ", 3)
            assert await process.wait() == 0
        finally:
            if process.returncode is None:
                process.kill()
            asyncio.get_running_loop().remove_reader(keyboard)
            os.close(keyboard)
            os.close(terminal)
    assert turns(fake.requests[1].request) == [("user", "hi"), ("assistant", "one"), ("user", "more")]
    assert (b"\x1b[2m" in screen) == fake.requests[1].request.speculation.return_spans == (not no_color)
