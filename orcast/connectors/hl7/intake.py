"""Storage and acknowledgement of batches of live messages.

1. Each message is applied to the state in one transaction. A rejected message is rolled back individually.
2. Kafka confirms delivery of all the records.
3. The transaction is committed to disk.
4. The messages are acknowledged. After a failure none is accepted, and a resend is not treated as a duplicate.
"""

import logging
import math
import secrets
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from orcast.common.errors import OrcastError
from orcast.common.time import DAY, HOUR
from orcast.connectors.hl7 import metrics
from orcast.connectors.hl7.context import MessageContext
from orcast.connectors.hl7.message import Dialect, ErrorCode, Hl7Error, Hl7Message
from orcast.connectors.hl7.state import MAX_PENDING_ENTRIES
from orcast.connectors.hl7.timestamps import is_future
from orcast.connectors.hl7.translator import PENDING_RETENTION_SECONDS, HandlerResult, ParsedMessage, Translator
from orcast.schemas.records import Record

_FALLBACK_MESSAGE = Hl7Message(b"MSH|^~\\&|||||||||P|2.5.1")  # used if the header can't be parsed
_MAX_MSA_TEXT_LENGTH = 80
_MAX_ERR_TEXT_LENGTH = 250

# Acknowledgement conditions from HL7 table 0155.
_ACK_ALWAYS = "AL"
_ACK_ON_ERROR = "ER"
_ACK_ON_SUCCESS = "SU"

log = logging.getLogger("orcast.hl7")

# The time, in epoch seconds, and the cause of the latest rejections in this process, for the Status page.
RECENT_REJECTIONS: deque[tuple[float, str]] = deque(maxlen=20)

SendRecords = Callable[[Sequence[Record]], object]

_STORAGE_ERROR = Hl7Error(ErrorCode.APPLICATION_INTERNAL_ERROR, "message could not be stored; resend it")
_FAST_FAILURE_SECONDS = 2.0  # an outage takes longer to raise an error
_UNREADY_SECONDS = 30.0  # after a failure, unless a message is stored sooner
_MAX_WARNINGS_PER_HOUR = 1_000
_MAX_LOGGED_CONTROL_ID_LENGTH = 40


@dataclass(slots=True)
class _HandledMessage:
    """A message (None if unparseable), and its result or rejection."""

    message: Hl7Message | None
    result: HandlerResult | Hl7Error


class MessageIntake:
    """Applies batches of messages, publishes their records and builds their acknowledgements. It is not thread-safe.

    Args:
        translator: The translator, with its state store.
        send_records: Publishes records. It must return only once they are durable, and raise otherwise.
    """

    def __init__(self, translator: Translator, send_records: SendRecords) -> None:
        self._translator = translator
        self._state = translator.state
        self._send_records = send_records
        self._is_feed_live = False
        self._failed_at = -math.inf
        self._logged_warnings: set[str] = set()
        self._warning_window_start = time.monotonic()
        self._overflow_count = 0  # pending entries dropped at the limit and not yet logged

    @property
    def is_failing(self) -> bool:
        """Whether storage failed recently, with no success since."""
        return time.monotonic() - self._failed_at < _UNREADY_SECONDS

    def process_batch(self, batch: Sequence[bytes]) -> list[bytes | None]:
        """Store the messages in `batch`.

        Args:
            batch: The messages, without MLLP framing.

        Returns:
            The ACK of each message, or None where its sender requests none. A storage failure gives a negative ACK.
        """
        start_time = time.monotonic()
        try:
            handled = self._store_batch(batch)
        except Exception as error:
            # A fast failure may be caused by one message, so bisect the batch to store the others.
            if len(batch) > 1 and time.monotonic() - start_time < _FAST_FAILURE_SECONDS:
                middle = len(batch) // 2
                return self.process_batch(batch[:middle]) + self.process_batch(batch[middle:])
            log.error("Could not store %d message(s): %s", len(batch), _format_safe_error(error))
            self._failed_at = time.monotonic()
            return [reject_message(self._try_parse_segments(data), _STORAGE_ERROR) for data in batch]
        return [self._acknowledge_message(item) for item in handled]

    def _store_batch(self, batch: Sequence[bytes]) -> list[_HandledMessage]:
        now = time.time()
        # Parsing all messages before applying any is much faster than alternating.
        parsed = [self._parse_message(data, now) for data in batch]
        with self._state.open_transaction():
            handled = [self._apply_message(item, now) if isinstance(item, ParsedMessage) else item for item in parsed]
            results = [item.result for item in handled if isinstance(item.result, HandlerResult)]
            if records := [record for result in results for record in result.records]:
                self._send_records(records)
        if records:
            self._failed_at = -math.inf
        metrics.RECORDS.inc(len(records))
        return handled

    def _parse_message(self, data: bytes, now: float) -> ParsedMessage | _HandledMessage:
        message = None
        try:
            message = Hl7Message(data, self._translator.settings.encoding)
            context = self._translator.build_context(message, reference_time=now)
            self._check_future_timestamp(context, now)
            return self._translator.parse_body(context)
        except Hl7Error as error:
            return _HandledMessage(message, error)

    def _apply_message(self, parsed: ParsedMessage, now: float) -> _HandledMessage:
        try:
            return _HandledMessage(parsed.context.message, self._translator.apply_message(parsed, now))
        except Hl7Error as error:
            return _HandledMessage(parsed.context.message, error)

    def _try_parse_segments(self, data: bytes) -> Hl7Message | None:
        try:
            return Hl7Message(data, self._translator.settings.encoding)
        except Hl7Error:
            return None

    def _check_future_timestamp(self, context: MessageContext, now: float) -> None:
        """Replace a future MSH-7 with `now` in a real-time feed. A future-dated test feed keeps its dates."""
        if not context.clock.is_dated:
            return
        documented_at = context.clock.documented_at.timestamp()
        if not is_future(documented_at, now):
            self._is_feed_live |= documented_at > now - DAY
        elif self._is_feed_live:
            context.warnings.append("MSH-7 is in the future, so the message is dated by its arrival")
            context.clock.set_fallback_time(now)
        else:
            context.warnings.append("MSH-7 is in the future; check the sender's clock and time zone")

    def _acknowledge_message(self, handled: _HandledMessage) -> bytes | None:
        result = handled.result
        if isinstance(result, Hl7Error):
            return reject_message(handled.message, result)
        metrics.ACCEPTED_MESSAGES.inc()
        for skipped_part in result.skipped_parts:
            metrics.SKIPPED_PARTS.inc()
            self.log_warning(f"Skipped: {skipped_part}")
        for warning in result.warnings:
            self.log_warning(warning)
        if result.pending_ids:
            self.log_warning(f"Entries are pending until their case starts: {result.reason}")
        if result.pending_ids or result.released_ids:
            metrics.PENDING_ENTRIES.inc(len(result.pending_ids) - len(result.released_ids) - result.dropped_count)
        if result.dropped_count:
            metrics.OVERFLOWED_ENTRIES.inc(result.dropped_count)
            self._overflow_count += result.dropped_count
            self.log_warning(f"Dropping the oldest pending entries; the limit is {MAX_PENDING_ENTRIES:,}")
        return _build_ack(handled.message, None)

    def delete_expired(self) -> None:
        """Delete expired state, and log the pending entries that were dropped since the last call."""
        try:
            with self._state.open_transaction():
                expired_count = self._state.delete_expired(time.time())
                metrics.PENDING_ENTRIES.set(self._state.pending.count_entries())
        except sqlite3.Error as error:
            log.error("Could not delete expired state: %s", error)
            return
        metrics.EXPIRED_ENTRIES.inc(expired_count)
        if expired_count:
            log.warning(
                "Dropped %d acknowledged entries that matched no case in %d hours",
                expired_count,
                PENDING_RETENTION_SECONDS // HOUR,
            )
        if self._overflow_count:
            log.warning("Dropped %d acknowledged entries at the limit on pending entries", self._overflow_count)
            self._overflow_count = 0

    def log_warning(self, warning: str) -> None:
        """Log `warning`, at most once per hour for the same text."""
        if time.monotonic() - self._warning_window_start > HOUR:
            self._logged_warnings = set()
            self._warning_window_start = time.monotonic()
        if warning not in self._logged_warnings and len(self._logged_warnings) < _MAX_WARNINGS_PER_HOUR:
            self._logged_warnings.add(warning)
            log.warning("%s", warning)


def reject_message(message: Hl7Message | None, error: Hl7Error) -> bytes | None:
    """Count and log the rejection of `message` for `error`, and return its negative ACK."""
    (metrics.FAILED_MESSAGES if error is _STORAGE_ERROR else metrics.REJECTED_MESSAGES).inc()
    control_id = message.header.get_raw(10) if message else ""
    log.warning("Rejected message %r: %s", control_id[:_MAX_LOGGED_CONTROL_ID_LENGTH], error)
    RECENT_REJECTIONS.append((time.time(), str(error)))
    return _build_ack(message, error)


def _format_safe_error(error: Exception) -> str:
    """Describe `error` for the log. Only orcast and SQLite errors are known to contain no message data."""
    return str(error) if isinstance(error, OrcastError | sqlite3.Error) else type(error).__name__


def _build_ack(message: Hl7Message | None, error: Hl7Error | None) -> bytes | None:
    """Build the ACK for `message`, in original or enhanced mode as its header requests.

    Only header fields are echoed. Return None if the sender requests no acknowledgement.
    """
    code = _select_ack_code(message, error) if message else "AR"
    if code is None:
        return None
    message = message or _FALLBACK_MESSAGE
    dialect = message.dialect
    control_id = message.header.get_raw(10)
    segments = [_build_ack_header(message)]
    if error is None:
        segments.append(["MSA", code, control_id])
    else:
        reason = _sanitize_text(str(error), dialect)
        segments.append(["MSA", code, control_id, reason[:_MAX_MSA_TEXT_LENGTH]])
        segments.append(_build_err_segment(error, reason, dialect))
    text = "".join(dialect.field.join(segment) + "\r" for segment in segments)
    return text.encode(dialect.encoding, "surrogateescape")


def _build_ack_header(message: Hl7Message) -> list[str]:
    get_sender_field = message.header.get_raw
    fields = {
        2: message.dialect.delimiters[1:],
        # The sending and receiving applications are swapped.
        3: get_sender_field(5) or "ORCAST",
        4: get_sender_field(6),
        5: get_sender_field(3),
        6: get_sender_field(4),
        7: f"{datetime.now(UTC):%Y%m%d%H%M%S%z}",
        9: _build_ack_message_type(message),
        10: secrets.token_hex(10),  # the control id
        11: get_sender_field(11) or "P",  # the processing id
        12: get_sender_field(12) or "2.5.1",
    }
    if character_set := get_sender_field(18):
        fields[18] = character_set
    return ["MSH", *(fields.get(number, "") for number in range(2, max(fields) + 1))]


def _build_ack_message_type(message: Hl7Message) -> str:
    separator = message.dialect.component
    components = message.header.get_raw(9).split(separator)
    event = components[1] if len(components) > 1 else ""
    return separator.join(["ACK", event, "ACK"]) if event else "ACK"


def _build_err_segment(error: Hl7Error, reason: str, dialect: Dialect) -> list[str]:
    separator = dialect.component
    location = separator.join(map(str, error.location or ()))
    description = error.code.name.replace("_", " ").capitalize()
    condition = separator.join([str(error.code.value), description, "HL70357"])
    severity = "E"
    return ["ERR", "", location, condition, severity, "", "", "", reason[:_MAX_ERR_TEXT_LENGTH]]


def _sanitize_text(text: str, dialect: Dialect) -> str:
    delimiters = dialect.delimiters
    return "".join(letter if letter.isascii() and letter not in delimiters else " " for letter in text)


def _select_ack_code(message: Hl7Message, error: Hl7Error | None) -> str | None:
    """Select the MSA-1 code. A sender reads one ACK per message, so the commit ACK has priority if it requests both."""
    commit_condition = message.header.get_raw(15).strip().upper()
    application_condition = message.header.get_raw(16).strip().upper()
    met_conditions = (_ACK_ALWAYS, _ACK_ON_ERROR if error else _ACK_ON_SUCCESS)
    if commit_condition in met_conditions:
        return _select_commit_code(error)
    is_original_mode = not application_condition and commit_condition not in (_ACK_ON_ERROR, _ACK_ON_SUCCESS)
    if application_condition in met_conditions or is_original_mode:
        return _select_application_code(error)
    return None


def _select_commit_code(error: Hl7Error | None) -> str:
    if error is None:
        return "CA"
    return "CR" if error.code.is_unsupported else "CE"


def _select_application_code(error: Hl7Error | None) -> str:
    if error is None:
        return "AA"
    is_rejected = error.code.is_unsupported or error.code is ErrorCode.APPLICATION_INTERNAL_ERROR
    return "AR" if is_rejected else "AE"
