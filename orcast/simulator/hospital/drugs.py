"""Sampling of one case's medications."""

from collections.abc import Iterator
from random import Random
from typing import Literal, NamedTuple

from orcast.simulator.hospital.catalogue import Anaesthetist, sample_lognormal
from orcast.simulator.hospital.timeline import CaseTimeline


class Dose(NamedTuple):
    minute: float
    name: str
    amount: float | None
    unit: str | None = "mg"
    action: Literal["given", "started", "rate_change", "stopped"] = "given"


def sample_doses(rng: Random, timeline: CaseTimeline, anaesthetist: Anaesthetist) -> list[Dose]:
    """Return the doses between the start and the stop of anaesthesia in `timeline`."""
    start = timeline.events["anaesthesia_start"]
    stop = timeline.events["anaesthesia_stop"]
    doses = [
        *_sample_induction_doses(rng, timeline),
        *_sample_maintenance_doses(rng, timeline),
        *_sample_emergence_doses(rng, timeline, anaesthetist),
    ]
    return [dose for dose in doses if start <= dose.minute < stop]


def _has_relaxant(timeline: CaseTimeline) -> bool:
    return timeline.is_general and timeline.technique != "airway"


def _sample_induction_doses(rng: Random, timeline: CaseTimeline) -> Iterator[Dose]:
    if rng.random() < 0.6:
        yield Dose(timeline.events["anaesthesia_start"] + rng.random(), "midazolam", 2)
    if rng.random() < 0.8:
        yield Dose(timeline.induction_minute - rng.random(), "fentanyl", rng.choice((50, 100)), "mcg")
    if timeline.is_general:
        yield Dose(timeline.induction_minute, "propofol", rng.randrange(100, 230, 10))
        if rng.random() < 0.65:
            yield Dose(timeline.induction_minute + sample_lognormal(rng, 8, 0.5), "dexamethasone", rng.choice((4, 8)))
    if timeline.technique == "spinal":
        yield Dose(timeline.induction_minute, "bupivacaine", rng.choice((10, 12, 15)))
    if _has_relaxant(timeline):
        yield Dose(timeline.induction_minute + 0.5, "rocuronium", rng.choice((30, 40, 50, 70)))
    if timeline.agent == "propofol":
        yield Dose(timeline.induction_minute + 1, "propofol", rng.choice((75, 100, 150)), "mcg/kg/min", "started")


def _sample_maintenance_doses(rng: Random, timeline: CaseTimeline) -> Iterator[Dose]:
    if "closing" in timeline.events:
        yield from _sample_antibiotic_doses(rng, timeline)
    if _has_relaxant(timeline):
        yield from _sample_relaxant_redoses(rng, timeline)
    for minute in _sample_dose_minutes(rng, timeline, mean_gap_minutes=sample_lognormal(rng, 70, 1)):
        yield Dose(minute, "phenylephrine", 100, "mcg")
    for minute in _sample_dose_minutes(rng, timeline, mean_gap_minutes=80):
        yield Dose(minute, "fentanyl", 50, "mcg")
    yield from _sample_anticoagulation_doses(rng, timeline.events)
    if timeline.bleeding_minute is not None:
        yield Dose(timeline.bleeding_minute + sample_lognormal(rng, 3, 0.5), "ephedrine", 10)
        if timeline.is_general and rng.random() < 0.4:
            yield Dose(timeline.bleeding_minute + sample_lognormal(rng, 15, 0.4), "red_cells", 1, "units", "started")


def _sample_antibiotic_doses(rng: Random, timeline: CaseTimeline) -> Iterator[Dose]:
    """Yield a dose shortly before the incision, and another every four hours."""
    incision = timeline.events["procedure_start"]
    whole_hours = int((timeline.events["procedure_finish"] - incision) / 60)
    for hours in range(0, whole_hours + 1, 4):
        yield Dose(incision + 60 * hours - sample_lognormal(rng, 8, 0.5), "cefazolin", 2000)


def _sample_relaxant_redoses(rng: Random, timeline: CaseTimeline) -> Iterator[Dose]:
    finish = timeline.events["procedure_finish"]
    minute = timeline.induction_minute
    while (minute := minute + sample_lognormal(rng, 42, 0.35)) < finish:
        # A redose is withheld if the end appears to be near.
        perceived_remaining_minutes = sample_lognormal(rng, finish - minute, 0.6)
        if perceived_remaining_minutes > 25:
            yield Dose(minute, "rocuronium", rng.choice((10, 20)))


def _sample_dose_minutes(rng: Random, timeline: CaseTimeline, mean_gap_minutes: float) -> Iterator[float]:
    """Yield random minutes from induction to the end of surgery, at least two minutes apart."""
    minute = timeline.induction_minute
    while (minute := minute + 2 + rng.expovariate(1 / mean_gap_minutes)) < timeline.events["procedure_finish"]:
        yield minute


def _sample_anticoagulation_doses(rng: Random, events: dict[str, float]) -> Iterator[Dose]:
    if "bypass_on" in events:
        yield Dose(events["bypass_on"] - sample_lognormal(rng, 6, 0.4), "heparin", 25000, "units")
    if "bypass_off" in events:
        yield Dose(events["bypass_off"] + sample_lognormal(rng, 8, 0.4), "protamine", 250)
    if "clamp_on" in events:
        yield Dose(events["clamp_on"] - sample_lognormal(rng, 6, 0.4), "heparin", 5000, "units")
    if "clamp_off" in events and rng.random() < 0.5:
        yield Dose(events["clamp_off"] + sample_lognormal(rng, 8, 0.4), "protamine", 30)


def _sample_emergence_doses(rng: Random, timeline: CaseTimeline, anaesthetist: Anaesthetist) -> Iterator[Dose]:
    finish = timeline.events["procedure_finish"]
    if timeline.agent == "propofol":
        if rng.random() < 0.6:
            yield Dose(timeline.taper_minute, "propofol", 50, "mcg/kg/min", "rate_change")
        yield Dose(timeline.agent_off_minute, "propofol", None, None, "stopped")
    if timeline.technique == "ventilated":
        return
    antiemetic_probability = 0.85 if timeline.is_general else 0.25
    if rng.random() < antiemetic_probability:
        # It is usually given near the end, and otherwise at the start.
        minute = timeline.induction_minute + sample_lognormal(rng, 6, 0.5)
        if rng.random() >= 0.2:
            minute = max(minute, finish - sample_lognormal(rng, 18, 0.65))
        yield Dose(minute, "ondansetron", 4)
    if timeline.is_general and rng.random() < 0.35:
        yield Dose(max(timeline.induction_minute, finish - sample_lognormal(rng, 30, 0.7)), "hydromorphone", 0.5)
    if timeline.is_general and rng.random() < 0.25:
        yield Dose(max(timeline.induction_minute, finish - sample_lognormal(rng, 14, 0.7)), "ketorolac", 15)
    if _has_relaxant(timeline) and rng.random() < 0.92:
        yield from _sample_reversal_doses(rng, timeline, anaesthetist)


def _sample_reversal_doses(rng: Random, timeline: CaseTimeline, anaesthetist: Anaesthetist) -> Iterator[Dose]:
    """Yield the reversal agents. Neostigmine acts more slowly than sugammadex, so it is given earlier."""
    uses_sugammadex = rng.random() < anaesthetist.sugammadex_probability
    offset_minutes = rng.gauss(-1, 4) if uses_sugammadex else rng.gauss(-6, 5)
    minute = min(timeline.events["procedure_finish"] + offset_minutes, timeline.emergence_minute - 1)
    minute = max(minute, timeline.events["procedure_start"])
    if uses_sugammadex:
        yield Dose(minute, "sugammadex", 200)
    else:
        yield Dose(minute, "neostigmine", 3)
        yield Dose(minute, "glycopyrrolate", 0.6)
