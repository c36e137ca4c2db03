import logging
import sys

from paceline_services.telemetry.logs import EscapingFormatter, printable


def test_control_characters_are_spelled_out_and_text_is_kept():
    assert printable("a\x1b[2J\r\x9b\x07\t삼🙂\n") == "a\\x1b[2J\\r\\x9b\\x07\t삼🙂\n"


def test_neither_a_message_nor_a_traceback_can_forge_a_record():
    try:
        raise ValueError("bad\nERROR forged\x1b[0m")
    except ValueError:
        record = logging.makeLogRecord(
            {"msg": "id %s", "args": ("x\nERROR forged",), "exc_info": sys.exc_info()}
        )
    first, *rest = EscapingFormatter().format(record).split("\n")
    assert first == "id x\\nERROR forged"
    assert all(line.startswith(" ") for line in rest)
    assert rest[-1].endswith("forged\\x1b[0m")
