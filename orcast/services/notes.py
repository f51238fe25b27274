"""The `orcast notes follow` process, which republishes bookings with fields extracted from their notes."""

from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

from orcast.common.arguments import ProgressCallback
from orcast.connectors.notes.client import ExtractionError
from orcast.connectors.notes.extractor import NoteExtractor
from orcast.connectors.notes.settings import require_note_settings
from orcast.schemas.records import CaseRecord
from orcast.streams.client import Producer, Subscription, subscribe
from orcast.streams.protocols import POLL_TIMEOUT_SECONDS

# An enriched booking supersedes its original, but never a version that arrived during extraction.
_VERSION_TIME_OFFSET = timedelta(milliseconds=1)
# A case that was scheduled this long ago may still be running.
_OPEN_CASE_LOOKBACK = timedelta(days=2)


def run_note_extractor(
    config: Path, *, from_start: bool, until_idle: float | None, on_progress: ProgressCallback
) -> None:
    """Republish each booking with its note's fields. Return after `until_idle` seconds with no booking, if set."""
    extractor = NoteExtractor(require_note_settings(config))
    with Producer() as producer:
        for booking in _iter_bookings(from_start, until_idle):
            if not extractor.should_enrich(booking):
                continue
            try:
                enriched_booking = extractor.enrich_booking(booking)
            except ExtractionError as error:
                on_progress(f"Case {booking.case_id!r} goes without its note's fields: {error}")
                continue
            if enriched_booking != booking:
                producer.send(
                    enriched_booking.model_copy(update={"documented_at": booking.documented_at + _VERSION_TIME_OFFSET})
                )


def _iter_bookings(from_start: bool, until_idle: float | None) -> Iterator[CaseRecord]:
    """Yield past bookings and then new ones. Unless `from_start`, past ones are limited to cases that may be open."""
    offsets = None
    if not from_start:
        with closing(Subscription("cases", from_start=True)) as subscription:
            open_bookings = _read_open_bookings(subscription)
            offsets = subscription.offsets
        yield from open_bookings
    for message in subscribe("cases", from_start=True, offsets=offsets, until_idle=until_idle):
        if isinstance(message, CaseRecord):
            yield message


def _read_open_bookings(subscription: Subscription) -> list[CaseRecord]:
    """Return the latest version of each booking whose case may still be open, in scheduled order."""
    cutoff_time = datetime.now(UTC) - _OPEN_CASE_LOOKBACK
    latest_by_case: dict[str, CaseRecord] = {}
    while not subscription.is_caught_up:
        for booking in subscription.poll(POLL_TIMEOUT_SECONDS):
            if not isinstance(booking, CaseRecord) or _get_scheduled_time(booking) < cutoff_time:
                continue
            if booking.documented_at >= latest_by_case.get(booking.case_id, booking).documented_at:
                latest_by_case[booking.case_id] = booking
    return sorted(latest_by_case.values(), key=_get_scheduled_time)


def _get_scheduled_time(booking: CaseRecord) -> datetime:
    return booking.scheduled_start or booking.documented_at
