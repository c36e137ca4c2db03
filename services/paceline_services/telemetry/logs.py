"""Logging setup, and escaping of untrusted text."""

import logging
import os
import re
import time

from paceline_services.telemetry import request_records
from paceline_services.telemetry.json_logs import JsonFormatter

# C0 and C1 controls except tab and newline, and the Unicode line separators.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


def printable(text: str) -> str:
    """Escape terminal control characters, except tabs and newlines."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class OnceAMinute:
    """Rate-limits log messages that clients can trigger. It stores each, so none may hold client text."""

    def __init__(self) -> None:
        self._last: dict[str, float] = {}

    def allows(self, message: str) -> bool:
        now = time.monotonic()
        if message in self._last and now - self._last[message] < 60:
            return False
        self._last[message] = now
        return True


class EscapingFormatter(logging.Formatter):
    """Keeps a message on one line, so that text from a client cannot forge a record."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return super().formatMessage(record).replace("\n", "\\n")

    def format(self, record: logging.LogRecord) -> str:
        # Only a traceback has more lines. Indent them, so that they cannot be mistaken for records.
        return printable(super().format(record)).replace("\n", "\n    ")


def configure_logging(service: str, *, as_json: bool = False, requests: bool = False) -> None:
    """Log to stderr: Paceline's packages from INFO up, libraries from WARNING up."""
    handler = logging.StreamHandler()
    handler.setFormatter(EscapingFormatter(f"%(asctime)s %(levelname)s {service}: %(message)s", "%H:%M:%S"))
    if as_json:
        handler.setFormatter(JsonFormatter(service))
        logging.captureWarnings(True)
        # Progress bars would break the lines. These are read when their libraries are imported.
        os.environ.update(TQDM_DISABLE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    request_records.logger.setLevel(logging.INFO if requests else logging.WARNING)
    handler.addFilter(lambda record: record.levelno >= logging.WARNING or record.name.startswith("paceline"))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
