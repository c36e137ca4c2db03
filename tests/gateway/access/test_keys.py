import pytest

from paceline_gateway.access.keys import read_key_file, read_keys
from paceline_services.errors import SetupError

FILE = """\
# Our keys, für alle
sk-alpha team=search models=small,org/large concurrency=8  # the night's batch

  c2stYmV0YQ==\tmodels="my model"
sk-gamma#1
"""


def described(keys):
    return [(key.secret, key.team, key.models, key.concurrency) for key in keys]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_key_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "keys").write_text(FILE, encoding, newline=newline)
    assert described(read_key_file(str(tmp_path / "keys"))) == [
        ("sk-alpha", "search", {"small", "org/large"}, 8),
        ("c2stYmV0YQ==", "", {"my model"}, None),
        ("sk-gamma#1", "", None, None),
    ]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("# nobody\n\n", "holds no key"),
        ("a\nhunter2,search", "line 2: a key must be"),
        ('["hunter2"]', "line 1: a key must be"),
        ("API_KEY=hunter2", "line 1: a key must be"),
        ("team=search hunter2", "line 1: a key must be"),
        ("search hunter2", "line 1: only team="),
        ("hunter2 model=small", "line 1: only team="),
        ("hunter2 team=a team=b", "team is given twice"),
        ("hunter2 team=", "team must be"),
        ("hunter2 models=", "models has an empty name"),
        ("hunter2 concurrency=0", "concurrency must be"),
        ("hunter2 models='a", "No closing quotation"),
        ("hunter2\nhunter2 concurrency=1", "line 2: this key is already on line 1"),
    ],
)
def test_a_faulty_file_is_refused_with_its_line_and_without_its_keys(tmp_path, text, problem):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(SetupError, match=problem) as raised:
        read_key_file(str(tmp_path / "keys"))
    assert "hunter2" not in str(raised.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("name", ["missing", ""])
def test_a_file_that_cannot_be_read_does_not_leave_the_gateway_open(name):
    with pytest.raises(SetupError, match="cannot read --api-key-file"):
        read_keys([], name)


def test_a_flag_does_not_lift_the_limits_that_the_file_gives_its_key(tmp_path):
    (tmp_path / "keys").write_text("a concurrency=1")
    assert described(read_keys(["a", "b"], str(tmp_path / "keys"))) == [
        ("a", "", None, 1),
        ("b", "", None, None),
    ]
