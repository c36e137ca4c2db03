import asyncio
import io
import json
import logging
from contextlib import suppress
from datetime import datetime

import pytest

from paceline_services.errors import RequestError, invalid_argument, unavailable
from paceline_services.telemetry import tracing
from paceline_services.telemetry.json_logs import JsonFormatter
from paceline_services.telemetry.request_records import current_traceparent, recording
from tests.services.collector import collecting

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
PARENT = f"00-{TRACE}-{CALLER}-01"
log = logging.getLogger("paceline.test")


@pytest.fixture
def written(caplog):
    caplog.set_level(logging.INFO, "paceline")
    handler = logging.StreamHandler(stream := io.StringIO())
    handler.setFormatter(JsonFormatter("verifier"))
    logging.root.addHandler(handler)
    yield stream.getvalue
    logging.root.removeHandler(handler)


def entries(written):
    return [json.loads(line) for line in written().splitlines()]


def test_any_text_and_a_traceback_stay_one_printable_line(written):
    text = 'x"}\n{"level": "forged\x1b[2J\x7f\x9b\u2028삼\ud800'
    try:
        raise ValueError(text)
    except ValueError:
        log.exception("got %s", text)
    assert written().removesuffix("\n").isprintable()
    (entry,) = entries(written)
    assert (entry["level"], entry["service"], entry["message"]) == ("ERROR", "verifier", f"got {text}")
    assert entry["exception"].endswith(f"ValueError: {text}")
    assert datetime.fromisoformat(entry["time"]).tzinfo


async def test_lines_carry_the_id_of_their_own_request_also_from_a_thread(written):
    async def serve(name):
        with recording("generate", name, ""):
            await asyncio.to_thread(log.warning, name)

    await asyncio.gather(serve("a"), serve("b"))
    log.warning("afterwards")
    ids = {each["message"]: each.get("request_id") for each in entries(written) if "operation" not in each}
    assert ids == {"a": "a", "b": "b", "afterwards": None}


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (None, "OK"),
        (invalid_argument("prompt", "is private"), "INVALID_ARGUMENT"),
        (asyncio.CancelledError(), "CANCELLED"),
        (KeyError("private"), "UNKNOWN"),
    ],
)
def test_a_request_ends_with_one_line_that_has_its_code_and_not_the_errors_text(written, error, code):
    with suppress(type(error) if error else ()), recording("generate", "a", PARENT) as record:
        record.fields["tokens"] = 3
        if error:
            raise error
    (entry,) = entries(written)
    assert entry.items() >= {"request_id": "a", "trace_id": TRACE, "code": code, "tokens": 3}.items()
    assert entry["message"].startswith(f"generate a: tokens=3 code={code} seconds=")
    assert "private" not in written()


@pytest.mark.parametrize("parent", ["", "nonsense", f"{PARENT}\n", PARENT.replace(TRACE, "0" * 32)])
def test_without_tracing_a_parent_is_handed_on_unless_it_is_malformed(parent):
    with recording("generate", "a", PARENT):
        assert current_traceparent() == PARENT
    with recording("generate", "a", parent):
        assert current_traceparent() == ""


def test_spans_reach_a_collector_under_their_parents_unless_the_caller_did_not_sample():
    with collecting() as collector, tracing.exporting_spans("gateway", collector.url):
        with (
            recording("outer", "a", PARENT),
            suppress(RequestError),
            recording("inner", "a", current_traceparent()),
        ):
            raise unavailable("gone")
        with recording("root", "b", "nonsense"), recording("unsampled", "c", f"00-{TRACE}-{CALLER}-00"):
            pass
    inner, outer, root = collector.spans
    assert (outer.service, outer.trace, outer.parent, outer.failed) == (
        "paceline-gateway",
        TRACE,
        CALLER,
        False,
    )
    assert (inner.trace, inner.parent, inner.failed) == (TRACE, outer.id, True)
    assert inner.attributes == {"paceline.request_id": "a", "paceline.code": "UNAVAILABLE"}
    assert (root.name, root.parent) == ("root", "")
