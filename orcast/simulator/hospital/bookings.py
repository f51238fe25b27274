"""Sampling of patients, operations and their bookings."""

import math
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from orcast.common.time import to_utc_datetime
from orcast.schemas.records import CaseRecord
from orcast.simulator.hospital import free_text
from orcast.simulator.hospital.catalogue import Procedure, Surgeon, load_procedures, sample_lognormal

# Median minutes from the start of anaesthesia to the incision.
PREPARATION_MINUTES = {"sedation": 9, "spinal": 30, "airway": 18, "general": 27, "major": 52, "ventilated": 65}
ANAESTHESIA_TYPES = {"sedation": "MAC", "spinal": "Spinal"}
SIDE_WEIGHTS = {"left": 47, "right": 47, "bilateral": 6}
COMBINED_PROCEDURE_PROBABILITY = 0.12
QUALIFIER_PROBABILITY = 0.14
MISSING_ATTRIBUTE_PROBABILITY = 0.04


@dataclass(slots=True, eq=False)
class Booking:
    """A simulated case before it runs: its latent parameters and its booking.

    Attributes:
        surgery_minutes: The median surgical duration for this patient and surgeon.
        booked_minutes: The time allocated in the schedule.
        fields: The fields of its `CaseRecord`.
        scheduled_start: The booked start, in seconds since the epoch.
        ready_time: When the patient is actually ready.
    """

    case_id: str
    procedure: Procedure
    surgeon: Surgeon
    surgery_minutes: float
    booked_minutes: float
    age: int
    fields: dict[str, Any]
    scheduled_start: float = 0.0
    ready_time: float = 0.0
    cancelled_at: float | None = None

    def build_record(self, documented_at: float, **changes: Any) -> CaseRecord:
        """Apply `changes` to `fields`, and return the booking as a record documented at `documented_at`."""
        self.fields |= changes
        return CaseRecord(
            case_id=self.case_id,
            documented_at=to_utc_datetime(round(documented_at)),
            scheduled_start=to_utc_datetime(self.scheduled_start),
            **self.fields,
        )


class _Operation(NamedTuple):
    """`parts` holds the main procedure and, optionally, a shorter one."""

    parts: list[Procedure]
    side: str | None
    qualifier: str | None

    @property
    def main(self) -> Procedure:
        return self.parts[0]

    @property
    def median_minutes(self) -> float:
        minutes = self.main.minutes + 0.6 * sum(part.minutes for part in self.parts[1:])
        factor = free_text.QUALIFIER_FACTORS[self.qualifier] if self.qualifier else 1.0
        if self.side == "bilateral":
            factor *= 1.6
        return minutes * factor


class _Patient(NamedTuple):
    """`difficulty` is a latent z-score, which is only weakly reflected in the booking."""

    age: int
    asa: int
    bmi: float
    difficulty: float

    @property
    def duration_factor(self) -> float:
        return math.exp(0.13 * self.difficulty + 0.04 * (self.asa - 2) + 0.008 * (self.bmi - 28))


def sample_booking(rng: Random, case_id: str, service: str, surgeon: Surgeon, *, is_urgent: bool = False) -> Booking:
    """Sample a case of `service` for `surgeon`. The caller assigns its room and times."""
    operation = _sample_operation(rng, service, surgeon, is_urgent=is_urgent)
    main = operation.main
    patient = _sample_patient(rng, is_urgent=is_urgent)
    booked_minutes = _sample_booked_minutes(rng, operation, patient, surgeon)
    attributes = _sample_attributes(rng, patient, main)
    is_free_text = rng.random() < surgeon.free_text_probability
    missing_duration_probability = 0.3 if is_urgent else 0.04
    fields: dict[str, Any] = {
        "procedure": free_text.sample_procedure_name(
            rng, operation.parts, operation.side, operation.qualifier, is_free_text=is_free_text
        ),
        "procedure_codes": [part.code for part in operation.parts] if rng.random() < 0.6 else [],
        "diagnosis": main.diagnosis if rng.random() < 0.8 else None,
        "note": free_text.sample_note(rng, main.diagnosis, patient.difficulty) if rng.random() < 0.5 else None,
        "scheduled_minutes": booked_minutes if rng.random() > missing_duration_probability else None,
        "surgeon": surgeon.name,
        "service": service,
        "urgency": rng.choice(("urgent", "urgent", "emergency")) if is_urgent else "elective",
        "anaesthesia_type": ANAESTHESIA_TYPES.get(main.technique, "General"),
        "patient_key": f"p{rng.getrandbits(48):012x}",
        "attributes": {
            name: value for name, value in attributes.items() if rng.random() > MISSING_ATTRIBUTE_PROBABILITY
        },
    }
    fields["attributes"]["position"] = main.position
    surgery_minutes = operation.median_minutes * patient.duration_factor * surgeon.duration_factor
    return Booking(case_id, main, surgeon, surgery_minutes, booked_minutes, patient.age, fields)


def _sample_operation(rng: Random, service: str, surgeon: Surgeon, *, is_urgent: bool) -> _Operation:
    procedures = load_procedures(service)
    weights = surgeon.procedure_weights
    if is_urgent:
        weights = tuple(
            weight if procedure.urgent else 0.0 for procedure, weight in zip(procedures, weights, strict=True)
        )
    [main] = rng.choices(procedures, weights)
    parts = [main]
    shorter_procedures = [procedure for procedure in procedures if procedure.minutes < main.minutes]
    if shorter_procedures and rng.random() < COMBINED_PROCEDURE_PROBABILITY:
        parts.append(rng.choice(shorter_procedures))
    side = None
    if main.sided:
        [side] = rng.choices(list(SIDE_WEIGHTS), list(SIDE_WEIGHTS.values()))
    qualifier = rng.choice(list(free_text.QUALIFIER_FACTORS)) if rng.random() < QUALIFIER_PROBABILITY else None
    return _Operation(parts, side, qualifier)


def _sample_patient(rng: Random, *, is_urgent: bool) -> _Patient:
    age = _round_and_clip(rng.gauss(58, 17), 16, 97)
    mean_asa = 1.3 + age / 60
    if is_urgent:
        mean_asa += 0.4
    asa = _round_and_clip(rng.gauss(mean_asa, 0.7), 1, 4)
    bmi = round(sample_lognormal(rng, 28, 0.2), 1)
    return _Patient(age, asa, bmi, difficulty=rng.gauss(0, 1))


def _round_and_clip(value: float, min_value: int, max_value: int) -> int:
    return min(max(round(value), min_value), max_value)


def _sample_booked_minutes(rng: Random, operation: _Operation, patient: _Patient, surgeon: Surgeon) -> int:
    """Sample a booked duration: a noisy, biased estimate, rounded to 15 minutes."""
    main = operation.main
    surgery_minutes = operation.median_minutes**0.7 * main.minutes**0.3 * math.exp(0.05 * patient.difficulty)
    emergence_minutes = 15
    estimated_minutes = surgery_minutes + PREPARATION_MINUTES[main.technique] + emergence_minutes
    minutes = sample_lognormal(rng, estimated_minutes * surgeon.booking_factor * 1.17, 0.18)
    return 15 * max(1, round(minutes / 15))


def _sample_attributes(rng: Random, patient: _Patient, procedure: Procedure) -> dict[str, float | str]:
    age = free_text.sample_age_value(rng, patient.age)
    sex = rng.choice("FM")
    if procedure.service == "Gynaecology":
        sex = "F"
    elif "prostat" in procedure.name:
        sex = "M"
    return {"age": age, "asa": patient.asa, "bmi": patient.bmi, "sex": sex}
