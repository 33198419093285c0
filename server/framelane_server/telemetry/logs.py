"""Logging configuration, which is the same in every process."""

from __future__ import annotations

import json
import logging
import re
from contextvars import ContextVar
from datetime import UTC, datetime

# Set by the task that serves a call, and added to every record that the task logs.
request_id: ContextVar[str] = ContextVar("request_id", default="")

_MAX_REQUEST_ID_LENGTH = 128
_TEXT_FORMAT = "%(asctime)s %(levelname)-7s %(message)s"
# Every character that a terminal or a log viewer interprets, except tab and newline.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def get_request_id() -> str:
    return request_id.get()[:_MAX_REQUEST_ID_LENGTH]


class _TextFormatter(logging.Formatter):
    """Indents continuation lines, so that a client's text cannot forge another record."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        suffix = f" (request {get_request_id()!a})" if request_id.get() else ""
        return super().formatMessage(record) + suffix

    def format(self, record: logging.LogRecord) -> str:
        text = _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], super().format(record))
        return text.replace("\n", "\n  ")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            "request_id": get_request_id(),
            **getattr(record, "fields", {}),
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({key: value for key, value in fields.items() if value not in ("", None)})


def configure_logging(level: str, log_format: str = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter(_TEXT_FORMAT))
    # Other libraries stay at WARNING: their debug lines can contain headers, including tokens.
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    logging.getLogger("framelane_server").setLevel(level.upper())
