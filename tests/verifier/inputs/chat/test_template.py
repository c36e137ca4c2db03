import pytest

from paceline_engine.errors import ModelError
from paceline_verifier.inputs.chat.template import read_chat_template

TEMPLATE = "{% for message in messages %}\n{{ message.content }} é\n{% endfor %}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_saved_on_windows_is_the_same_template(tmp_path, encoding):
    (tmp_path / "chat").write_text(TEMPLATE, encoding=encoding, newline="\r\n")
    assert read_chat_template(str(tmp_path / "chat")) == TEMPLATE


def test_the_tags_that_transformers_adds_to_jinja_are_allowed():
    template = (
        "{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    )
    assert read_chat_template(template) == template


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "cannot read"),
        (b"", "not a Jinja template"),
        (TEMPLATE.encode("latin-1"), "not UTF-8"),
        (b"{% for message in messages %}\n{{ message }}", "line 2: .*endfor"),
        (b"\n\n{{ messages[0 }}", "line 3"),
    ],
)
def test_a_bad_template_is_refused_before_any_request(tmp_path, content, problem):
    if content is not None:
        (tmp_path / "chat").write_bytes(content)
    with pytest.raises(ModelError, match=problem):
        read_chat_template(str(tmp_path / "chat"))
