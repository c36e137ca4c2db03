import base64
import random

import pytest

from paceline_gateway.access.keys import read_key_file
from paceline_services.errors import SetupError

TITLES = (
    "api_key key KEY Keys API-KEY apiKey x-api-key token Tokens access_token VLLM_API_KEY $API_KEY keys.txt"
)
RULES = "----- --- ***** ____ ~~~ ... +---+ |---| - * + > // -- /* */ ``` --keys--"
COMMENTS = (
    "//old //hunter2 --old /*old*/ <!--old--> ::old %old ```text //sk-Zq81hunter2Xw7Lm0pR //" + "aB3d" * 8
)
LABELS = "Keys: production: hunter2: **Staging:** 1. 2) -sk-hunter2 <hunter2> `hunter2` **hunter2** |hunter2|"
KEYS = (
    "123 a abc test secret password changeme EMPTY none token-abc123 key1 monkey my-key my-api-key "
    "user:pass sk-1234 -abc _abc !hunter2 $2b$12$abc p@ss/w0rd! /a+b/c== 1.2.3 eyJhbGc.eyJzdWI.SflKxw "
    "secret-key 550e8400-e29b-41d4-a716-446655440000"
)


def read(tmp_path, text):
    (tmp_path / "file").write_text(text)
    return [key.secret for key in read_key_file(str(tmp_path / "file"))]


@pytest.mark.parametrize(
    "line", [*f"{TITLES} {RULES} {COMMENTS} {LABELS}".split(), "key team=name", "- hunter2", "// hunter2"]
)
def test_a_line_that_is_not_a_key_is_refused_with_its_number_and_is_not_quoted(tmp_path, line):
    with pytest.raises(SetupError, match=r"line 2: this looks like a .*, not a key") as raised:
        read(tmp_path, f"sk-first\n{line}\nsk-last\n")
    assert "hunter2" not in str(raised.value).replace(str(tmp_path), "")


def test_keys_that_people_choose_are_valid(tmp_path):
    assert read(tmp_path, KEYS.replace(" ", "\n")) == KEYS.split()


def test_generated_keys_are_valid_even_if_they_start_like_a_comment(tmp_path):
    rng, keys = random.Random(0), []
    for size in (16, 24, 32, 48, 64):
        for start in (b"", b"\xff\xff", b"\xfb\xef", b"\xf8"):  # //, __, -- and - in the two alphabets
            for _ in range(50):
                data = start + rng.randbytes(size - len(start))
                padded = [base64.b64encode(data).decode(), base64.urlsafe_b64encode(data).decode()]
                keys += {*padded, *(each.rstrip("=") for each in padded), data.hex()}
    assert {"//", "--", "__"} <= {key[:2] for key in keys}
    assert read(tmp_path, "\n".join(keys)) == keys
