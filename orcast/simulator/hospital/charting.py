"""Generation of a case's records from its timeline, with documentation delays, omissions and errors."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from random import Random
from typing import TypedDict

from orcast.common.time import MINUTE, to_utc_datetime
from orcast.schemas.records import EventRecord, MedicationRecord, Record, VitalsRecord
from orcast.simulator.hospital.bookings import Booking
from orcast.simulator.hospital.catalogue import Anaesthetist, sample_lognormal
from orcast.simulator.hospital.drugs import sample_doses
from orcast.simulator.hospital.monitors import sample_vitals
from orcast.simulator.hospital.timeline import CaseTimeline

# The probability that an event is never documented. Billing requires the start and the stop.
OMISSION_PROBABILITIES = {
    "room_in": 0,
    "anaesthesia_start": 0,
    "anaesthesia_stop": 0.002,
    "room_out": 0,
    "procedure_start": 0.01,
    "procedure_finish": 0.03,
    "intubation": 0.03,
    "extubation": 0.05,
    "closing": 0.35,
}
DEFAULT_EVENT_OMISSION_PROBABILITY = 0.25
MEDICATION_OMISSION_PROBABILITY = 0.03
BACKFILL_PROBABILITY = 0.07
WRONG_TIME_PROBABILITY = 0.025
SPURIOUS_EVENT_PROBABILITY = 0.03
# Events with a lower omission probability are also backfilled less often.
PROMPT_OMISSION_THRESHOLD = 0.01


class _TimeFields(TypedDict):
    """The fields that every timed record has."""

    case_id: str
    occurred_at: datetime
    documented_at: datetime


def generate_case_records(
    rng: Random, booking: Booking, timeline: CaseTimeline, anaesthetist: Anaesthetist, room_in: float
) -> Iterator[Record]:
    generator = _RecordGenerator(rng, booking, timeline, anaesthetist, room_in)
    yield from generator.generate_events()
    yield from generator.generate_medications()
    yield from generator.generate_spurious_event()
    yield from generator.generate_vitals()


@dataclass(frozen=True, slots=True)
class _RecordGenerator:
    """Generates one case's records. Minutes are offsets from the timestamp `room_in`."""

    rng: Random
    booking: Booking
    timeline: CaseTimeline
    anaesthetist: Anaesthetist
    room_in: float

    def generate_events(self) -> Iterator[EventRecord]:
        for number, (name, minute) in enumerate(self.timeline.events.items(), 1):
            omission_probability = OMISSION_PROBABILITIES.get(name, DEFAULT_EVENT_OMISSION_PROBABILITY)
            if self.rng.random() >= omission_probability:
                for time_fields in self._generate_versions(
                    minute, is_prompt=omission_probability < PROMPT_OMISSION_THRESHOLD
                ):
                    yield EventRecord(id=f"e{number}", name=name, **time_fields)

    def generate_medications(self) -> Iterator[MedicationRecord]:
        for number, dose in enumerate(sample_doses(self.rng, self.timeline, self.anaesthetist), 1):
            if self.rng.random() >= MEDICATION_OMISSION_PROBABILITY:
                for time_fields in self._generate_versions(dose.minute, is_prompt=False):
                    yield MedicationRecord(
                        id=f"m{number}",
                        name=dose.name,
                        action=dose.action,
                        dose=dose.amount,
                        unit=dose.unit,
                        **time_fields,
                    )

    def generate_spurious_event(self) -> Iterator[EventRecord]:
        """Occasionally yield an event that did not happen, followed by its retraction."""
        rng = self.rng
        if rng.random() < SPURIOUS_EVENT_PROBABILITY:
            minute = rng.uniform(self.timeline.events["procedure_start"], self.timeline.events["procedure_finish"])
            name = rng.choice(("closing", "procedure_finish", "extubation"))
            retraction_minute = minute + 0.2 + sample_lognormal(rng, 3, 0.8)
            yield EventRecord(id="e0", name=name, **self._build_time_fields(minute, minute))
            yield EventRecord(id="e0", name=name, retracted=True, **self._build_time_fields(minute, retraction_minute))

    def generate_vitals(self) -> Iterator[VitalsRecord]:
        lag_seconds = self.rng.randint(1, 8)
        for minute, values in sample_vitals(self.rng, self.timeline, self.anaesthetist, self.booking.age):
            timestamp = self._to_timestamp(minute)
            yield VitalsRecord(
                case_id=self.booking.case_id,
                values=values,
                occurred_at=to_utc_datetime(timestamp),
                documented_at=to_utc_datetime(timestamp + lag_seconds),
            )

    def _generate_versions(self, minute: float, *, is_prompt: bool) -> Iterator[_TimeFields]:
        """Yield the times of an entry at `minute`, occasionally preceded by a version with a wrong time."""
        rng = self.rng
        backfill_probability = BACKFILL_PROBABILITY / 4 if is_prompt else BACKFILL_PROBABILITY
        if rng.random() < backfill_probability:
            documented_minute = minute + sample_lognormal(rng, 15, 0.7)
        else:
            documented_minute = minute + sample_lognormal(rng, self.anaesthetist.charting_delay_minutes, 0.9)
        if rng.random() < WRONG_TIME_PROBABILITY:
            yield self._build_time_fields(minute - rng.uniform(2, 12), documented_minute)
            documented_minute += 0.5 + sample_lognormal(rng, 6, 0.8)
        yield self._build_time_fields(minute, documented_minute)

    def _build_time_fields(self, occurred_minute: float, documented_minute: float) -> _TimeFields:
        return _TimeFields(
            case_id=self.booking.case_id,
            occurred_at=to_utc_datetime(self._to_timestamp(occurred_minute)),
            documented_at=to_utc_datetime(self._to_timestamp(documented_minute)),
        )

    def _to_timestamp(self, minute: float) -> int:
        return round(self.room_in + minute * MINUTE)
