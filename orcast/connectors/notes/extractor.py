"""Enrichment of bookings with attributes extracted from their notes.

Forecasting models read only records, so they never block on the language model.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Any

from orcast.common.arguments import ProgressCallback
from orcast.common.errors import OrcastError
from orcast.common.files import open_atomic_text
from orcast.common.limits import MAX_NAMES_PER_RECORD
from orcast.connectors.notes.client import CompletionClient, ExtractionError, ServerUnavailableError
from orcast.connectors.notes.prompts import SPAN_SUFFIX, build_request, extract_attributes
from orcast.connectors.notes.settings import NoteSettings
from orcast.schemas.records import CaseRecord, Record

CACHE_VERSION = "v1"
MAX_CONSECUTIVE_FAILURES = 3
_PROGRESS_INTERVAL_BOOKINGS = 200


class NoteExtractor:
    """Extracts attributes from one booking at a time, and caches the completions on disk."""

    def __init__(self, settings: NoteSettings) -> None:
        self.settings = settings
        self._client = CompletionClient(settings)
        # Completions quote notes, so the cache is readable only by its owner.
        self._cache_directory = settings.cache.expanduser() / CACHE_VERSION
        self._cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def should_enrich(self, booking: CaseRecord) -> bool:
        """Return whether `booking` is active, has text to extract from, and has no extracted attributes yet."""
        if booking.retracted or booking.cancelled:
            return False
        if any(name.endswith(SPAN_SUFFIX) for name in booking.attributes):
            return False
        text = booking.note or ""
        if self.settings.plans:
            text += booking.procedure or ""
        return bool(text.strip())

    def enrich_booking(self, booking: CaseRecord) -> CaseRecord:
        """Return a copy of `booking` with the extracted attributes. Existing attributes have priority.

        Raises:
            ExtractionError: The request failed, or the result has more than `MAX_NAMES_PER_RECORD` attributes.
        """
        completion = self._fetch_completion(build_request(booking, self.settings))
        attributes = extract_attributes(completion, booking, self.settings) | booking.attributes
        if len(attributes) > MAX_NAMES_PER_RECORD:
            raise ExtractionError(f"exceeding the limit of {MAX_NAMES_PER_RECORD} attributes")
        return booking.model_copy(update={"attributes": attributes})

    def _fetch_completion(self, request: dict[str, Any]) -> dict[str, Any]:
        """Return the cached completion for `request`, or request and cache it. Failures are not cached."""
        digest = sha256(json.dumps(request).encode()).hexdigest()
        path = self._cache_directory / f"{digest}.json"
        try:
            return dict(json.loads(path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            pass  # a cache miss or a corrupt file
        completion = self._client.request_completion(request)
        with open_atomic_text(path) as file:
            json.dump(completion, file)
        return completion


def enrich_records(
    records: Iterable[Record], settings: NoteSettings, on_progress: ProgressCallback
) -> Iterator[Record]:
    """Yield `records` with their bookings enriched. A booking whose extraction fails is yielded unchanged.

    Args:
        records: Records of any kind.
        settings: The `[notes]` settings.
        on_progress: Receives progress lines and the final summary.

    Raises:
        OrcastError: The server was unavailable for `MAX_CONSECUTIVE_FAILURES` bookings in a row.
    """
    batch = _BatchExtraction(settings)
    for record in records:
        if record.kind == "case" and batch.extractor.should_enrich(record):
            record = batch.enrich_booking(record)
            if batch.requested_count % _PROGRESS_INTERVAL_BOOKINGS == 0:
                on_progress(f"Notes: {batch.requested_count:,} read")
        yield record
    on_progress(batch.format_summary())


class _BatchExtraction:
    """Counts the outcomes of a run, and aborts it after repeated server failures."""

    def __init__(self, settings: NoteSettings) -> None:
        self.extractor = NoteExtractor(settings)
        self.requested_count = 0
        self._enriched_count = 0
        self._failure_counts = Counter[str]()
        self._consecutive_failure_count = 0

    def enrich_booking(self, booking: CaseRecord) -> CaseRecord:
        self.requested_count += 1
        try:
            result = self.extractor.enrich_booking(booking)
        except ExtractionError as error:
            self._count_failure(error)
            return booking
        self._consecutive_failure_count = 0
        if result != booking:
            self._enriched_count += 1
        return result

    def _count_failure(self, error: ExtractionError) -> None:
        self._failure_counts[str(error)] += 1
        if isinstance(error, ServerUnavailableError):
            self._consecutive_failure_count += 1
        else:
            self._consecutive_failure_count = 0
        if self._consecutive_failure_count == MAX_CONSECUTIVE_FAILURES:
            raise OrcastError(
                f"the language model at {self.extractor.settings.host} failed {MAX_CONSECUTIVE_FAILURES} times in a "
                f"row: {error}. Completed responses are cached; run the command again, or remove [notes] from the "
                "settings"
            ) from None

    def format_summary(self) -> str:
        parts = [f"Notes: {self._enriched_count:,} of {self.requested_count:,} bookings gained fields"]
        for reason, count in self._failure_counts.most_common():
            parts.append(f"{count:,} unchanged after {reason}")
        return "; ".join(parts)
