import json

import click
import pytest

from paceline_cli.bench.prompt_files import read_prompts
from paceline_cli.bench.prompts import Prompt, select

TEXTS = ["[INST] Grüße", "삼겹살\u2028🙂"]


def lines(make):
    return "\n\n".join(json.dumps(make(text), ensure_ascii=False) for text in TEXTS)


def said(speaker, text):
    return {"from": speaker, "value": text}


FORMS = {
    "list": json.dumps(TEXTS, indent=2),
    "strings in lines": lines(lambda text: text),
    "turns": lines(lambda text: {"question_id": 1, "turns": [text, "And then?"]}),
    "prompt": lines(lambda text: {"prompt": text, "messages": None}),
    "sharegpt": json.dumps(
        [{"conversations": [said("gpt", "x"), said("human", text), said("gpt", "y")]} for text in TEXTS]
    ),
    "plain": "\n \n".join(TEXTS),
}


@pytest.fixture
def read(tmp_path):
    def read(data, name="prompts.jsonl"):
        path = tmp_path / name
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_prompts(path)

    return read


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same_however_it_was_saved(read, form):
    name = {"plain": "a.txt", "strings in lines": "a.jsonl"}.get(form, "no-suffix")
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        for ending in ("\n", "\r\n"):
            data = f"\n{FORMS[form]}\n\n".replace("\n", ending).encode(encoding)
            assert [prompt.content for prompt in read(data, name)] == TEXTS


def test_messages_keep_their_history_and_lose_the_final_answer(read):
    messages = [
        {"role": role, "content": "x"} for role in ("system", "user", "assistant", "user", "assistant")
    ]
    record = json.dumps({"messages": messages, "category": "chat"})
    assert read(f"\n{record}") == [Prompt(content=messages[:4], category="chat", line=2)]


def test_sharegpt_keeps_a_system_message_and_reports_conversations_without_a_prompt(read, capsys):
    records = [{"conversations": []}, {"conversations": [said("system", "s"), said("human", "h")]}]
    (prompt,) = read(json.dumps(records))
    assert prompt.content == [{"role": "system", "content": "s"}, {"role": "user", "content": "h"}]
    assert "Skipped 1 of 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: not valid JSON: Expecting ','"),
        ('[\n"a",\n7\n]', "line 3: a prompt must be text, not 7"),
        ('[\n"a"\n"b"]', "line 3: not valid JSON: a comma is missing"),
        ('["a",\n"b"', "line 2: the file ends before"),
        ('["a"]\n["b"]', "line 2: more follows the list"),
        ('"a"\n{"question": "b"}', r'line 2: an object needs .* has \["question"\]'),
        ('{"turns": []}', 'line 1: "turns" must be a list of texts'),
        ('{"prompt": " "}', 'line 1: "prompt" is empty'),
        ('{"messages": [{"role": "user"}]}', "line 1: message 1 needs"),
        ('{"messages": []}', 'no message with the role "user"'),
        ('{"conversations": [{"from": "human"}]}', "line 1: turn 1 needs"),
        ('{"prompt": "\\ud83d"}', "line 1: .* half of a character"),
        ('"a"\n"Grüße"'.encode("cp1252"), "line 2: not valid UTF-8"),
        (b"PK\x03\x04\x14\x00", "line 1: not text"),
        pytest.param("[" * 100_000, "line 1: cannot be read", id="deep"),
        ("[]", "holds no prompts"),
        ("", "holds no prompts"),
    ],
)
def test_a_bad_file_gets_the_line_and_the_cause(read, data, message):
    with pytest.raises(click.ClickException, match=message):
        read(data)


def test_a_table_is_not_taken_for_plain_text(read):
    with pytest.raises(click.ClickException, match="csv files are not read"):
        read("id,prompt\n1,hi", "a.csv")


def test_a_few_prompts_cover_the_categories_and_many_repeat():
    prompts = [Prompt(content=name, category=name[0]) for name in ("a1", "a2", "a3", "b1")]
    assert [prompt.content for prompt in select(prompts, 5)] == ["a1", "b1", "a2", "a3", "a1"]
