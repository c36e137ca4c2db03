"""Logs as one JSON object a line."""

import json
import logging
from datetime import UTC, datetime

from paceline_services.telemetry.request_records import current_record


class JsonFormatter(logging.Formatter):
    """Adds the ids of the current request, and whatever a call gives as `extra={"fields": ...}`."""

    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "service": self._service,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if request := current_record.get():
            entry |= request.ids
        entry |= getattr(record, "fields", {})
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        # The output is ASCII, so no text can end the line or reach a terminal as a control character.
        return json.dumps(entry)


def adopt_library_loggers() -> None:
    """Routes library logs to our handler. transformers and torch add plain-text handlers on import."""
    for logger in list(logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            for handler in [each for each in logger.handlers if type(each) is logging.StreamHandler]:
                logger.removeHandler(handler)
                logger.propagate = True
