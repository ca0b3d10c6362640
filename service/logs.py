"""Structured logging: one JSON object per line, including the id and metadata of the current audit.

Log only ids, counts and our own messages, never transcripts, explanations or secrets. The `event`
field of a record is a stable identifier; its `message` may be reworded.
"""

import contextlib
import json
import logging
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime

from nlaudit.errors import NlauditError

_audit_fields: ContextVar[Mapping[str, object]] = ContextVar("audit_fields")
_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "color_message"}


@contextlib.contextmanager
def bind_audit_id(
    audit_id: str | None, metadata: Mapping[str, str] | None = None
) -> Iterator[None]:
    """Add `audit_id` and `metadata` to every record of this task and the tasks that it starts."""
    token = _audit_fields.set({"audit": audit_id} | ({"metadata": metadata} if metadata else {}))
    try:
        yield
    finally:
        _audit_fields.reset(token)


def _get_message(record: logging.LogRecord) -> str:
    message = record.getMessage()
    # After the first line, asyncio includes the failed task's repr with its exception message.
    return message.partition("\n")[0] if record.name == "asyncio" else message


def _get_extra_fields(record: logging.LogRecord) -> dict[str, object]:
    fields = dict(_audit_fields.get({}))
    fields |= {k: value for k, value in vars(record).items() if k not in _STANDARD_ATTRIBUTES}
    if record.exc_info and (error := record.exc_info[1]):
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        # A third-party exception message may quote its input, which can be a transcript.
        type_name = type(error).__name__
        fields["error"] = f"{type_name}: {error}" if isinstance(error, NlauditError) else type_name
        frames = traceback.extract_tb(error.__traceback__)
        fields["traceback"] = [f"{f.filename}:{f.lineno} in {f.name}" for f in frames]
    return fields


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _get_message(record),
        }
        return json.dumps(fields | _get_extra_fields(record), default=str)


class TerminalFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = _get_extra_fields(record)
        fields.pop("event", None)  # Redundant beside the message.
        pairs = (f"{name}={value}" for name, value in fields.items())
        time = self.formatTime(record, "%H:%M:%S")
        return " ".join([time, record.levelname.lower(), _get_message(record), *pairs])


def configure_logging() -> None:
    """Log to standard error: as text on a terminal, otherwise as JSON."""
    handler = logging.StreamHandler()
    handler.setFormatter(TerminalFormatter() if sys.stderr.isatty() else JsonFormatter())
    # Other libraries log at WARNING: at INFO, httpx logs webhook URLs, which may be secrets.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("nlaudit").setLevel(logging.INFO)
    logging.captureWarnings(True)
