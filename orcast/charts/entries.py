"""One version of one record, in the compact form that a chart stores."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from sys import intern

from orcast.schemas.records import MILESTONES, CaseRecord, Record


@lru_cache(maxsize=16_384)
def normalize_name(name: str) -> str:
    """Return the canonical spelling of `name`: `Anesthesia Start` becomes `anaesthesia_start`."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold()).replace("anesthe", "anaesthe")


@dataclass(slots=True, eq=False)
class ChartEntry:
    """One version of one record, in compact form.

    Attributes:
        kind: The record's kind: `case`, `event`, `medication` or `vitals`.
        documented_time: The start of the validity interval, inclusive.
        is_retracted: Whether this version retracts the record.
        digest: A hash of the content.
        occurred_time: When the event happened. For a booking, it equals `documented_time`.
        name: The normalized name of the event or drug.
        action: The normalized action of a medication.
        amount: The value of an event, or the dose of a medication.
        unit: The unit of the dose.
        values: The readings of a vitals record, by signal.
        booking: The record itself, if it is a booking.
        superseded_time: The end of the validity interval, exclusive.
    """

    kind: str
    documented_time: float
    is_retracted: bool
    digest: str
    occurred_time: float
    name: str = ""
    action: str = ""
    amount: float | None = None
    unit: str = ""
    values: dict[str, float] | None = None
    booking: CaseRecord | None = None
    superseded_time: float = math.inf

    @classmethod
    def from_record(cls, record: Record) -> "ChartEntry":
        documented_time = record.documented_at.timestamp()
        entry = cls(record.kind, documented_time, record.retracted, digest="", occurred_time=documented_time)
        # The digest is part of a storage key, so the layout of `content` must not change.
        content: object
        if record.kind == "case":
            entry.booking = record
            content = _build_booking_content(record)
        elif record.kind == "vitals":
            entry.occurred_time = record.occurred_at.timestamp()
            entry.values = record.values
            content = (entry.occurred_time, sorted(record.values.items()))
        elif record.kind == "event":
            entry.occurred_time = record.occurred_at.timestamp()
            entry.name = normalize_name(record.name)
            entry.amount = record.value
            content = (entry.occurred_time, entry.name, entry.amount)
        else:
            entry.occurred_time = record.occurred_at.timestamp()
            entry.name = normalize_name(record.name)
            entry.amount = record.dose
            entry.unit = intern((record.unit or "").strip())
            entry.action = normalize_name(record.action)
            content = (entry.occurred_time, entry.name, entry.action, entry.amount, record.unit)
        entry.digest = blake2b(repr(content).encode(), digest_size=8).hexdigest()
        return entry

    @property
    def precedence(self) -> tuple[float, bool, str]:
        """The sort key of versions: later documentation wins, then a retraction, then the greater digest."""
        return self.documented_time, self.is_retracted, self.digest

    @property
    def is_milestone(self) -> bool:
        return self.kind == "event" and self.name in MILESTONES

    def is_valid_at(self, timestamp: float) -> bool:
        return self.documented_time <= timestamp < self.superseded_time


def _build_booking_content(booking: CaseRecord) -> list[tuple[str, object]]:
    """Return the fields of `booking` in a form that is independent of attribute order and UTC offset."""
    fields = booking.model_dump(exclude={"documented_at", "id", "retracted"}, exclude_defaults=True)
    fields["attributes"] = sorted(booking.attributes.items())
    fields["scheduled_start"] = booking.scheduled_start and booking.scheduled_start.timestamp()
    return sorted(fields.items())
