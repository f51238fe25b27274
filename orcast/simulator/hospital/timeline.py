"""The ground truth of one case, in minutes from entering the room."""

from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from orcast.simulator.hospital.bookings import PREPARATION_MINUTES, Booking
from orcast.simulator.hospital.catalogue import Anaesthetist, sample_lognormal

# Intraoperative events, each with its mean position as a fraction of the time from incision to closing.
STAGE_FRACTIONS = {
    "scope": {"scope_in": 0.03, "specimen_sent": 0.65},
    "limb": {"tourniquet_up": 0.02, "implant_in": 0.7, "tourniquet_down": 0.95},
    "implant": {"imaging": 0.35, "implant_in": 0.7},
    "keyhole": {"insufflation": 0.06, "specimen_sent": 0.75, "desufflation": 0.96},
    "open": {"retractor_placed": 0.12, "specimen_sent": 0.62, "count_correct": 0.95},
    "bypass": {"bypass_on": 0.35, "cross_clamp_on": 0.4, "cross_clamp_off": 0.7, "bypass_off": 0.8},
    "chest": {"one_lung_ventilation": 0.04, "specimen_sent": 0.72, "two_lung_ventilation": 0.93},
    "cranial": {"dura_open": 0.25, "specimen_sent": 0.55, "dura_closed": 0.92},
    "vessel": {"clamp_on": 0.4, "clamp_off": 0.78},
}
COMPLICATIONS = ("bleeding", "converted_to_open", "second_surgeon_called", "waiting_for_equipment")

SPINAL_CONVERSION_PROBABILITY = 0.25
COMPLICATION_PROBABILITY = 0.08
COMPLICATION_OR_ABANDONMENT_PROBABILITY = 0.1
COMPLICATION_CHARTING_PROBABILITY = 0.6
DELAYED_EMERGENCE_PROBABILITY = 0.05
RECOVERY_DELAY_PROBABILITY = 0.04


@dataclass(frozen=True, slots=True)
class CaseTimeline:
    """One case's events and anaesthetic. The agent is reduced at `taper_minute` and stopped at `agent_off_minute`."""

    technique: str
    agent: str
    events: dict[str, float]
    induction_minute: float
    taper_minute: float
    agent_off_minute: float
    emergence_minute: float
    bleeding_minute: float | None

    @property
    def is_general(self) -> bool:
        return _is_general(self.technique)


class _Surgery(NamedTuple):
    events: dict[str, float]
    bleeding_minute: float | None


class _Emergence(NamedTuple):
    events: dict[str, float]
    taper_minute: float
    agent_off_minute: float
    emergence_minute: float


def sample_timeline(rng: Random, booking: Booking, anaesthetist: Anaesthetist) -> CaseTimeline:
    """Sample the preparation, surgery and emergence of `booking`."""
    technique = booking.procedure.technique
    if technique == "spinal" and rng.random() < SPINAL_CONVERSION_PROBABILITY:
        technique = "general"
    events, induction_minute = _sample_preparation(rng, technique, anaesthetist)
    incision = events["procedure_start"]
    surgery = _sample_surgery(rng, booking, incision)
    emergence = _sample_emergence(rng, technique, anaesthetist, incision, surgery.events["procedure_finish"])
    agent = "propofol"
    if _is_general(technique):
        [agent] = rng.choices(("sevoflurane", "desflurane", "propofol"), anaesthetist.agent_weights)
    return CaseTimeline(
        technique=technique,
        agent=agent,
        events=events | surgery.events | emergence.events,
        induction_minute=induction_minute,
        taper_minute=emergence.taper_minute,
        agent_off_minute=emergence.agent_off_minute,
        emergence_minute=emergence.emergence_minute,
        bleeding_minute=surgery.bleeding_minute,
    )


def _is_general(technique: str) -> bool:
    return technique not in ("sedation", "spinal")


def _sample_preparation(rng: Random, technique: str, anaesthetist: Anaesthetist) -> tuple[dict[str, float], float]:
    """Return the events up to the incision, and the minute of induction."""
    start = rng.uniform(0.2, 3)
    minutes = sample_lognormal(rng, PREPARATION_MINUTES[technique] * anaesthetist.duration_factor, 0.3)
    induction_minute = start + min(sample_lognormal(rng, 6, 0.35), 0.5 * minutes)
    events = {"room_in": 0.0, "anaesthesia_start": start, "procedure_start": start + minutes}
    if _is_general(technique):
        events["induction"] = induction_minute
        events["intubation"] = induction_minute + min(sample_lognormal(rng, 3, 0.4), 0.3 * minutes)
    if technique == "spinal":
        events["spinal_placed"] = induction_minute
    if technique in ("major", "ventilated"):
        events["arterial_line_placed"] = start + minutes * rng.uniform(0.35, 0.7)
    return events, induction_minute


def _sample_surgery(rng: Random, booking: Booking, incision: float) -> _Surgery:
    """Sample the main part of the operation from the minute `incision`, and the closure if there is a wound."""
    procedure = booking.procedure
    has_closure = procedure.course not in ("scope", "eye")
    if has_closure:
        closure_minutes = sample_lognormal(
            rng, (2 + 0.11 * booking.surgery_minutes) * booking.surgeon.closing_duration_factor, 0.4
        )
        main_minutes = sample_lognormal(rng, booking.surgery_minutes * 0.87, procedure.spread)
    else:
        closure_minutes = 0.0
        main_minutes = sample_lognormal(rng, booking.surgery_minutes, procedure.spread)
    stages = _sample_stages(rng, procedure.course, main_minutes)

    bleeding_minute = None
    outcome_sample = rng.random()
    if outcome_sample < COMPLICATION_PROBABILITY:
        onset = main_minutes * rng.uniform(0.15, 0.9)
        delay = sample_lognormal(rng, 8 + 0.4 * booking.surgery_minutes, 0.65)
        main_minutes += delay
        stages = {name: minute + delay if minute > onset else minute for name, minute in stages.items()}
        complication = rng.choice(
            [
                candidate
                for candidate in COMPLICATIONS
                if candidate != "converted_to_open" or procedure.course == "keyhole"
            ]
        )
        if rng.random() < COMPLICATION_CHARTING_PROBABILITY:
            stages[complication] = onset
        if complication == "bleeding":
            bleeding_minute = incision + onset
    elif outcome_sample < COMPLICATION_OR_ABANDONMENT_PROBABILITY:
        main_minutes *= rng.uniform(0.15, 0.5)
        stages = {name: minute for name, minute in stages.items() if minute < main_minutes}

    events = {name: incision + minute for name, minute in stages.items()}
    events["procedure_finish"] = incision + main_minutes + closure_minutes
    if has_closure:
        events["closing"] = incision + main_minutes
    return _Surgery(events, bleeding_minute)


def _sample_stages(rng: Random, procedure_type: str, main_minutes: float) -> dict[str, float]:
    """Return the minutes from the incision to each stage. The times are random, and the order is fixed."""
    mean_fractions = STAGE_FRACTIONS.get(procedure_type, {})
    fractions = sorted(rng.betavariate(20 * fraction, 20 * (1 - fraction)) for fraction in mean_fractions.values())
    return {name: main_minutes * fraction for name, fraction in zip(mean_fractions, fractions, strict=True)}


def _sample_emergence(
    rng: Random, technique: str, anaesthetist: Anaesthetist, incision: float, finish: float
) -> _Emergence:
    events = {}
    # The anaesthetist's estimate of the finish is noisy, so the taper can be early or late.
    taper_minute = max(incision, finish - sample_lognormal(rng, anaesthetist.taper_minutes, 0.65))
    agent_off_minute = max(taper_minute, finish + rng.gauss(-1.5, 3))
    if technique == "ventilated":
        stop = finish + sample_lognormal(rng, 24, 0.35)
        # The patient leaves intubated, so all three times are after the case.
        taper_minute = agent_off_minute = emergence_minute = stop + 60
    elif _is_general(technique):
        emergence_delay = sample_lognormal(rng, 15, 0.6) if rng.random() < DELAYED_EMERGENCE_PROBABILITY else 0
        washout_minute = agent_off_minute + sample_lognormal(rng, 8 * anaesthetist.duration_factor, 0.45)
        emergence_minute = max(finish + 1, washout_minute) + emergence_delay
        events["extubation"] = emergence_minute
        stop = emergence_minute + sample_lognormal(rng, 8, 0.4)
    else:
        stop = finish + sample_lognormal(rng, 7, 0.45)
        emergence_minute = agent_off_minute + sample_lognormal(rng, 5, 0.4)
    if rng.random() < RECOVERY_DELAY_PROBABILITY:
        stop += sample_lognormal(rng, 15, 0.7)
    events["anaesthesia_stop"] = stop
    events["room_out"] = stop + rng.uniform(0.5, 3)
    return _Emergence(events, taper_minute, agent_off_minute, emergence_minute)
