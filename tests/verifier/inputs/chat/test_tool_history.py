"""Earlier calls reach the prompt once, whatever the chat template does with them."""

import pytest

from paceline.v1 import generation_pb2 as pb
from paceline_verifier.dialects.registry import BY_NAME
from tests.tiny import byte_tokenizer
from tests.verifier.chat_models import chat, ids_of, prompter_of

LISTING = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
OBJECT = "{{ call.function.name }} {{ call.function.arguments | tojson }}"
EACH_ARGUMENT = "{% for key, value in call.function.arguments | items %}"


def template(call="", listing=LISTING, check=""):
    calls = f"{{% for call in m.tool_calls %}}{call}{{% endfor %}}"
    return (
        f"{listing}{{% for m in messages %}}{check}[{{{{ m.role }}}}]{{{{ m.content }}}}{calls}{{% endfor %}}"
    )


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


def prompt_with(source, arguments='{"city": "Oslo"}'):
    calls = [
        pb.ToolCall(id="call_of_some_length_1", name="weather", arguments=arguments),
        pb.ToolCall(id="toolu_2", name="weather", arguments='{"city": "Rome"}'),
    ]
    request = chat(
        ("user", "Well?"),
        ("assistant", "", {"tool_calls": calls}),
        ("tool", "sunny", {"tool_call_id": calls[1].id}),
        ("tool", "snowy", {"tool_call_id": calls[0].id}),
        tools=[pb.Tool(name="weather", description="Looks outside.")],
    )
    prompter = prompter_of(byte_tokenizer(), source)
    return prompter.decode(ids_of(prompter, request))


@pytest.mark.parametrize(
    "source",
    [
        template(OBJECT),
        template(),
        template(listing=""),
        template(OBJECT, listing=""),
        template("{{ call.function.name + call.function.arguments }}"),
        template("{{ call.function.arguments }}"),
        template(
            refusing("call.id | length != 9") + OBJECT,
            check=refusing("m.role == 'tool' and m.tool_call_id | length != 9"),
        ),
        template(OBJECT, check=refusing("m.tool_calls and m.tool_calls | length > 1")),
        template("{% if loop.first %}" + OBJECT + "{% endif %}"),
        template(listing="", check=refusing("m.role not in ('user', 'assistant')")),
    ],
    ids=[
        *("complete", "no calls", "nothing", "no listing", "joins a string", "prints the object"),
        *("nine-character ids", "refuses a second call", "drops a second call", "two roles"),
    ],
)
def test_each_tool_call_and_result_is_in_the_prompt_once(source):
    prompt = prompt_with(source)
    once = ("Looks outside.", '{"city": "Oslo"}', '{"city": "Rome"}', "sunny", "snowy")
    assert [prompt.count(each) for each in once] == [1] * len(once), prompt


def test_calls_that_are_split_are_each_followed_by_their_own_result():
    prompt = prompt_with(template("{% if loop.first %}" + OBJECT + "{% endif %}"))
    assert prompt.endswith('"Oslo"}[tool]snowy[assistant]weather {"city": "Rome"}[tool]sunny')


def test_a_call_that_broke_off_can_be_sent_back():
    assert "Osl" in prompt_with(template(EACH_ARGUMENT + "{{ value }}{% endfor %}"), '{"city": "Osl')


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (template("<tool_call>{{ call.function | tojson }}</tool_call>"), "hermes"),
        (template(listing=LISTING + "Answer with <tool_call>."), "hermes"),
        (template(listing=LISTING + "Answer with <|tool_call|>."), "granite"),
        (
            template("[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"),
            "mistral",
        ),
        (
            template(
                f"<tool_call><function={{{{ call.function.name }}}}>{EACH_ARGUMENT}"
                f"<parameter={{{{ key }}}}>{{{{ value }}}}{{% endfor %}}"
            ),
            "qwen3_coder",
        ),
        (
            template(
                f"<tool_call>{{{{ call.function.name }}}}{EACH_ARGUMENT}"
                f"<arg_key>{{{{ key }}}}</arg_key><arg_value>{{{{ value }}}}{{% endfor %}}"
            ),
            "glm47",
        ),
        (template(" to=functions." + OBJECT), "openai"),
        (template(), None),
    ],
)
def test_the_dialect_is_learned_from_the_template_and_only_then_from_the_flag(source, name):
    assert prompter_of(byte_tokenizer(), source).style.dialect == BY_NAME.get(name)
    assert (
        prompter_of(byte_tokenizer(), source, tool_call_parser="lfm2").style.dialect
        == BY_NAME[name or "lfm2"]
    )


def test_calls_that_a_template_drops_are_written_in_the_dialect_of_the_models_tokens():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|tool_call_start|>", "<|tool_call_end|>"], special_tokens=True)
    call = pb.ToolCall(name="f", arguments='{"a": "<|tool_call_end|>"}')
    ids = ids_of(prompter_of(tokenizer, template()), chat(("assistant", "", {"tool_calls": [call]})))
    assert (
        tokenizer.decode(ids) == '[assistant]<|tool_call_start|>[f(a="<|tool_call_end|>")]<|tool_call_end|>'
    )
    assert ids.count(tokenizer.convert_tokens_to_ids("<|tool_call_end|>")) == 1


def rendered(source, *turns):
    prompter = prompter_of(byte_tokenizer(), source)
    return prompter.decode(ids_of(prompter, chat(*turns)))


@pytest.mark.parametrize(
    ("check", "prompt"),
    [
        ("", "[system]A[system]B[user]C[system]D"),
        (refusing("m.role == 'system' and not loop.first"), "[system]A\n\nB[user]C[user]D"),
        (
            "{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}",
            "[system]A\n\nB[user]C[user]D",
        ),
        (
            refusing("(m.role == 'user') != (loop.index0 is even) or m.role == 'system'"),
            "[user]A\n\nB\n\nC\n\nD",
        ),
    ],
    ids=["anywhere", "refuses a later one", "drops a later one", "refuses all"],
)
def test_every_system_message_is_in_the_prompt(check, prompt):
    turns = ("system", "A"), ("system", "B"), ("user", "C"), ("system", "D")
    assert rendered(template(check=check), *turns) == prompt


def test_roles_are_made_to_alternate_for_a_template_that_insists():
    check = refusing("m.role == 'user' and not loop.first and loop.previtem.role != 'assistant'")
    call = {"tool_calls": [pb.ToolCall(name="f", arguments="{}")]}
    turns = ("user", "A"), ("user", "B"), ("assistant", "", call), ("tool", "C"), ("user", "D")
    assert rendered(template(OBJECT, check=check), *turns) == "[user]A\n\nB[assistant]f {}[tool]C\n\nD"


def test_an_answer_with_reasoning_text_and_a_call_can_be_sent_back():
    source = template(OBJECT, check=refusing("m.tool_calls and m.content and m.thinking"))
    answer = {"reasoning": "Hm.", "tool_calls": [pb.ToolCall(name="f", arguments="{}")]}
    assert rendered(source, ("assistant", "A", answer)) == "[assistant]Af {}"
