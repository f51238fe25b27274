"""The hospital's procedures and staff. They are the same for every seed; only the patients vary."""

import csv
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from random import Random
from typing import Literal

from pydantic import BaseModel

# Assigned to rooms cyclically.
ROOM_SERVICES = (
    "General surgery",
    "Orthopaedics",
    "Gastroenterology",
    "Urology",
    "Cardiothoracic",
    "Gynaecology",
    "Otolaryngology",
    "Neurosurgery",
    "Orthopaedics",
    "Ophthalmology",
    "General surgery",
    "Plastic surgery",
    "Vascular surgery",
    "Orthopaedics",
    "Gastroenterology",
    "Neurosurgery",
)
# These services have short turnovers, and exchange no cases with other services.
DEDICATED_SUITE_SERVICES = ("Gastroenterology", "Ophthalmology")


class Procedure(BaseModel, frozen=True):
    """One row of procedures.csv.

    Attributes:
        minutes: The median duration from incision to finish.
        spread: The standard deviation of the log duration.
        technique: `airway` is general anaesthesia with no relaxant, `major` adds invasive lines, and `ventilated`
            leaves the room intubated.
        course: The type of operation, which selects its intraoperative events.
    """

    code: str
    service: str
    name: str
    short: str
    diagnosis: str
    weight: float
    minutes: float
    spread: float
    technique: Literal["sedation", "spinal", "airway", "general", "major", "ventilated"]
    course: str
    position: str
    sided: bool
    urgent: bool


@dataclass(frozen=True, slots=True)
class Surgeon:
    """A surgeon's parameters.

    Attributes:
        duration_factor: Multiplies the surgical duration.
        closing_duration_factor: Multiplies the duration of closure.
        booking_factor: Multiplies the booked duration.
        free_text_probability: The probability that a procedure name is free text instead of a pick-list entry.
        procedure_weights: Sampling weights of the service's procedures.
    """

    name: str
    duration_factor: float
    closing_duration_factor: float
    booking_factor: float
    free_text_probability: float
    procedure_weights: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Anaesthetist:
    """An anaesthetist's parameters. `charting_delay_minutes` and `taper_minutes` are medians, and probabilities are per
    case.
    """

    name: str
    duration_factor: float
    charting_delay_minutes: float
    agent_weights: tuple[float, ...]  # for sevoflurane, desflurane and propofol
    bis_probability: float
    sugammadex_probability: float
    taper_minutes: float


def sample_lognormal(rng: Random, median: float, log_sd: float) -> float:
    """Sample a log-normal value with `median`, whose logarithm has the standard deviation `log_sd`."""
    return median * rng.lognormvariate(0, log_sd)


@cache
def load_procedures(service: str) -> list[Procedure]:
    rows = csv.DictReader(files(__package__).joinpath("procedures.csv").read_text("utf-8").splitlines())
    # The codes are fictitious, and belong to no real code set.
    all_procedures = [
        Procedure.model_validate({"code": f"SIM-{101 + number}", **row}) for number, row in enumerate(rows)
    ]
    return [procedure for procedure in all_procedures if procedure.service == service]


@cache
def create_surgeon(number: int, service: str) -> Surgeon:
    rng = Random(f"surgeon {number}")
    return Surgeon(
        name=f"s{number}",
        duration_factor=sample_lognormal(rng, 1, 0.18),
        closing_duration_factor=sample_lognormal(rng, 1, 0.25),
        booking_factor=sample_lognormal(rng, 1, 0.15),
        free_text_probability=rng.uniform(0.2, 0.7),
        procedure_weights=tuple(sample_lognormal(rng, procedure.weight, 0.7) for procedure in load_procedures(service)),
    )


@cache
def create_anaesthetist(number: int) -> Anaesthetist:
    rng = Random(f"anaesthetist {number}")
    return Anaesthetist(
        name=f"a{number}",
        duration_factor=sample_lognormal(rng, 1, 0.15),
        charting_delay_minutes=sample_lognormal(rng, 1, 0.5),
        agent_weights=(sample_lognormal(rng, 6, 0.5), sample_lognormal(rng, 1.5, 1), sample_lognormal(rng, 1.5, 1)),
        bis_probability=rng.uniform(0.1, 0.9),
        sugammadex_probability=rng.uniform(0.2, 1),
        taper_minutes=sample_lognormal(rng, 10, 0.4),
    )
