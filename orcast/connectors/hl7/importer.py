"""Import of HL7 files, which may be plain, batched (FHS/BHS) or MLLP-framed."""

import math
import re
import time
from codecs import BOM_UTF8
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from zoneinfo import ZoneInfo

from tqdm import tqdm

from orcast.common.arguments import ProgressCallback
from orcast.common.errors import OrcastError
from orcast.common.time import HOUR
from orcast.connectors.hl7.message import MAX_MESSAGE_BYTES, Hl7Error, Hl7Message, parse_header
from orcast.connectors.hl7.state import Hl7StateStore
from orcast.connectors.hl7.timestamps import is_misdated
from orcast.connectors.hl7.translator import HandlerResult, ParsedMessage, Translator
from orcast.schemas.records import Record

MAX_FILE_BYTES = 2_000_000_000

# MSH at the start of a line or of an MLLP frame, perhaps after blanks and a byte order mark.
_HEADER = re.compile(rb"MSH[^\w\s]")
_LINE_ENDS = (b"\r", b"\n", b"\x0b", b"\x1c")
_MAX_INDENT = 200
# The end of a frame, or a batch's own header or trailer.
_MESSAGE_END = re.compile(rb"\x1c|[\r\n](?:BTS|FTS|BHS|FHS)(?![\w ])")

_BATCH_SIZE = 100  # messages
_CLEANUP_INTERVAL_SECONDS = 6 * HOUR
_MIN_MESSAGES_TO_TRUNCATE = 100  # an import of this size lists only some of its skipped messages
_MAX_LISTED_PER_REASON = 5
_MAX_LISTED_NOTICES = 50


@dataclass(slots=True)
class _FileMessage:
    location: str
    data: bytes
    documented_at: float = -math.inf  # -inf if unknown
    is_dated: bool = False  # whether MSH-7 is present and plausible


def read_hl7_records(
    paths: Sequence[Path], config_path: Path | None, zone: ZoneInfo | None, on_progress: ProgressCallback
) -> Iterator[Record]:
    """Yield the records of the messages in `paths`, applied in order of MSH-7 across all files.

    Args:
        paths: The files to read.
        config_path: The settings file, or None for the defaults.
        zone: If given, the time zone of every site.
        on_progress: Receives each line of the final report, which lists skipped messages with their reasons.

    Raises:
        OrcastError: A file is too large or has no HL7 message, or every message is rejected.
    """
    with closing(Hl7StateStore()) as state, state.open_transaction():
        translator = Translator.from_config(config_path, zone, state)
        messages = [message for path in paths for message in _load_messages(path, translator)]
        messages.sort(key=lambda message: message.documented_at)
        report = _ImportReport(len(messages))
        last_cleanup_time = -math.inf
        with tqdm(total=len(messages), unit=" messages", delay=2, leave=False, disable=None) as progress:
            for start in range(0, len(messages), _BATCH_SIZE):
                batch = messages[start : start + _BATCH_SIZE]
                if batch[0].documented_at > last_cleanup_time + _CLEANUP_INTERVAL_SECONDS:
                    last_cleanup_time = batch[0].documented_at
                    state.delete_expired(last_cleanup_time)
                yield from _translate_batch(batch, translator, report)
                progress.update(len(batch))
    for line in report.format_summary():
        on_progress(line)
    if report.rejected_count == len(messages):
        raise OrcastError("no message could be read, so nothing was written")


class _ImportReport:
    """Collects the outcome of each message, by its location in the files."""

    def __init__(self, message_count: int) -> None:
        self.rejected_count = 0
        self._message_count = message_count
        self._imported_locations: set[str] = set()
        self._locations_by_skip_reason: dict[str, list[str]] = defaultdict(list)
        self._pending_entries: dict[int, tuple[str, str]] = {}  # location and reason, by entry id
        self._skipped_parts = Counter[str]()
        self._warnings = Counter[str]()

    def add_rejection(self, location: str, error: Hl7Error) -> None:
        self.rejected_count += 1
        self._locations_by_skip_reason[str(error)].append(location)

    def add_result(self, location: str, result: HandlerResult) -> None:
        for notice in result.skipped_parts:
            self._skipped_parts[notice] += 1
        for notice in result.warnings:
            self._warnings[notice] += 1
        for entry_id in result.pending_ids:
            self._pending_entries[entry_id] = (location, result.reason)
        for entry_id in result.released_ids:
            pending_location, _ = self._pending_entries.pop(entry_id)
            self._imported_locations.add(pending_location)
        if result.records:
            self._imported_locations.add(location)
        elif not result.pending_ids:
            self._locations_by_skip_reason[result.reason].append(location)

    def format_summary(self) -> Iterator[str]:
        """Yield the lines of the report. Call it once, at the end: entries that are still pending count as skipped."""
        for location, reason in dict.fromkeys(self._pending_entries.values()):
            if location in self._imported_locations:
                reason = f"in part, as {reason}"
            self._locations_by_skip_reason[reason].append(location)
        for reason, locations in self._locations_by_skip_reason.items():
            listed_locations = (
                locations if self._message_count < _MIN_MESSAGES_TO_TRUNCATE else locations[:_MAX_LISTED_PER_REASON]
            )
            for location in listed_locations:
                yield f"Skipped {location}: {reason}"
            if len(locations) > len(listed_locations):
                yield f"  and {len(locations) - len(listed_locations):,} more for that reason"
        for heading, counts in (("Left out", self._skipped_parts), ("Warning", self._warnings)):
            for notice, count in counts.most_common(_MAX_LISTED_NOTICES):
                yield f"{heading} ({count:,}): {notice}"
            if len(counts) > _MAX_LISTED_NOTICES:
                yield f"  and {len(counts) - _MAX_LISTED_NOTICES:,} less frequent ones"
        yield f"Imported {len(self._imported_locations):,} of {self._message_count:,} messages"


def _translate_batch(batch: list[_FileMessage], translator: Translator, report: _ImportReport) -> list[Record]:
    """Translate `batch`. Parsing all messages before applying any is much faster than alternating."""
    parsed_messages = []
    for message in batch:
        try:
            parsed_messages.append((message, _parse_file_message(message, translator)))
        except Hl7Error as error:
            report.add_rejection(message.location, error)
    records = []
    for message, parsed in parsed_messages:
        try:
            result = translator.apply_message(parsed, now=message.documented_at)
        except Hl7Error as error:
            report.add_rejection(message.location, error)
        else:
            report.add_result(message.location, result)
            records += result.records
    return records


def _parse_file_message(message: _FileMessage, translator: Translator) -> ParsedMessage:
    context = translator.build_context(
        Hl7Message(message.data, translator.settings.encoding), reference_time=message.documented_at
    )
    if not message.is_dated:
        cause = "in the future" if context.clock.is_dated else "empty"
        context.warnings.append(
            f"MSH-7 is {cause}, so the message is dated by its position in the file and its own times"
        )
        context.clock.set_fallback_time(message.documented_at)
    return translator.parse_body(context)


def _load_messages(path: Path, translator: Translator) -> list[_FileMessage]:
    """Load the messages of `path` with their documentation times.

    A file is in arrival order, so a message with a missing or implausible MSH-7 is dated no earlier than its
    predecessor.
    """
    now = time.time()
    messages = [_FileMessage(location, data) for location, data in _split_messages(path)]
    _assign_timestamps(messages, translator)
    dated_messages = [message for message in messages if message.is_dated]
    for previous, message, following in zip(dated_messages, dated_messages[1:], dated_messages[2:], strict=False):
        if all(is_misdated(message.documented_at, other.documented_at, now) for other in (previous, following)):
            message.documented_at = -math.inf
            message.is_dated = False

    # Leading messages with no time take the first known time, or the current time if there is none.
    previous_time = next((message.documented_at for message in messages if math.isfinite(message.documented_at)), now)
    for message in messages:
        if not message.is_dated:
            message.documented_at = max(message.documented_at, previous_time)
        previous_time = message.documented_at
    return messages


def _assign_timestamps(messages: list[_FileMessage], translator: Translator) -> None:
    encoding = translator.settings.encoding
    reference_time = 0.0
    for message in messages:
        with suppress(Hl7Error):  # the error is reported when the whole message is parsed
            clock = translator.build_clock(parse_header(message.data, encoding), reference_time)
            message.is_dated = clock.is_dated
            message_time = (
                clock.documented_at
                if clock.is_dated
                else clock.find_latest_event_time(Hl7Message(message.data, encoding))
            )
            if message_time:
                reference_time = message.documented_at = message_time.timestamp()


def _is_line_start(content: bytes, start: int) -> bool:
    prefix = content[start - _MAX_INDENT : start] if start > _MAX_INDENT else b"\n" + content[:start]
    return prefix.removesuffix(BOM_UTF8).rstrip(b" \t").endswith(_LINE_ENDS)


def _split_messages(path: Path) -> Iterator[tuple[str, bytes]]:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise OrcastError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes; split it")
    starts = [match.start() for match in _HEADER.finditer(content) if _is_line_start(content, match.start())]
    if not starts:
        is_utf16 = b"M\0S\0H" in content[:99]
        cause = "the encoding is UTF-16; convert it to UTF-8" if is_utf16 else "no line begins with MSH"
        raise OrcastError(f"{path} contains no HL7 v2 message: {cause}")
    is_wrapped = any(marker in content for marker in (b"\x1c", b"BTS", b"FTS", b"BHS", b"FHS"))
    for number, (start, end) in enumerate(pairwise([*starts, len(content)]), 1):
        location = f"{path}, message {number}"
        if end - start > MAX_MESSAGE_BYTES:
            raise OrcastError(f"{location} is longer than {MAX_MESSAGE_BYTES:,} bytes")
        data = content[start:end]
        if is_wrapped:
            data = _MESSAGE_END.split(data, maxsplit=1)[0]
        # In concatenated files, the next file's byte order mark trails the message.
        yield location, data.removesuffix(BOM_UTF8)
