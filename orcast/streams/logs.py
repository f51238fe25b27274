"""Every service's structured logging: JSON Lines on standard error, with no values from records."""

import json
import logging
import traceback
from datetime import UTC, datetime

log = logging.getLogger("orcast.service")

# Faust names its loggers after the module of our subclasses.
_FAUST_LOGGER_NAME = "orcast.streams.backends.kafka.faust_app"
_MAX_EVENT_LENGTH = 200
_MAX_DEDUPLICATED_WARNINGS = 1_000
_logged_warnings: set[str] = set()


class JsonLinesFormatter(logging.Formatter):
    """Formats a record without exception text or a library's arguments, either of which may hold message values."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "event": _get_event_template(record),
            **getattr(record, "event_fields", {}),
        }
        error_type, _, trace = record.exc_info or (None, None, None)
        if error_type:
            frames = traceback.extract_tb(trace)
            entry["error"] = error_type.__name__
            entry["stack"] = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames]
        return json.dumps(entry)


def _get_event_template(record: logging.LogRecord) -> str:
    """Return the first line of the message template, without its arguments, unless it is orcast's own."""
    if record.name.partition(".")[0] == "orcast" and record.name != _FAUST_LOGGER_NAME:
        return record.getMessage()
    if not isinstance(record.msg, str):
        return type(record.msg).__name__
    # asyncio puts object representations on the following lines.
    first_line = record.msg.partition("\n")[0]
    return first_line[:_MAX_EVENT_LENGTH]


def configure_logging() -> None:
    """Send orcast's events, and other libraries' errors, to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLinesFormatter())
    handler.addFilter(lambda record: record.name != "orcast.board.audit")  # it has its own JSON format and handler
    logging.basicConfig(level=logging.ERROR, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("orcast").setLevel(logging.INFO)
    logging.getLogger(_FAUST_LOGGER_NAME).setLevel(logging.ERROR)
    # These log every failed connection attempt, many times a second. The worker logs the outage itself.
    for name in ("aiokafka", "kafka"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


def log_event(event: str, level: int = logging.INFO, /, **fields: object) -> None:
    """Log the constant text `event` at `level`, with `fields` as additional JSON keys."""
    log.log(level, event, extra={"event_fields": fields})


def warn_once(event: str, **fields: object) -> None:
    """Log a warning only the first time that this `event` occurs with these `fields`."""
    key = f"{event}{fields}"
    if key not in _logged_warnings and len(_logged_warnings) < _MAX_DEDUPLICATED_WARNINGS:
        _logged_warnings.add(key)
        log_event(event, logging.WARNING, **fields)
