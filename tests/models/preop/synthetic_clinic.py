"""Synthetic cases of a small Dutch cardiac centre, with known median durations."""

import numpy as np

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.common.time import to_utc_datetime
from orcast.models.preop.pipeline import PreopModel
from orcast.schemas.forecasts import MEDIAN_INDEX
from orcast.schemas.records import SPANS, CaseRecord, EventRecord

MEDIAN_MINUTES = {"Wondtoilet": 50, "Lobectomie": 130, "Aortaklepvervanging": 200, "Coronaire bypass": 260}
CODES = {name: f"K{100 * index}" for index, name in enumerate(MEDIAN_MINUTES, 1)}
SURGEON_FACTORS = {"de Vries": 0.8, "Bakker": 1.0, "Smit": 1.25}


def make_booking(**fields):
    return CaseRecord(**{"case_id": "c", "documented_at": to_utc_datetime(1.7e9), **fields})


def generate_records(count, seed, *, with_phases=True, with_codes=False, duration_factor=1.0):
    rng = np.random.default_rng(seed)
    for number in range(count):
        name, surgeon = str(rng.choice(list(MEDIAN_MINUTES))), str(rng.choice(list(SURGEON_FACTORS)))
        has_maze, is_obese, latent_factor = rng.random() < 0.3, rng.random() < 0.4, rng.lognormal(0, 0.2)
        expected_minutes = (MEDIAN_MINUTES[name] + 45 * has_maze) * latent_factor
        minutes = duration_factor * expected_minutes * SURGEON_FACTORS[surgeon] * rng.lognormal(0, 0.12)
        start, case_id = 1.7e9 + 40_000 * number, f"{seed}-{number}"
        booking = make_booking(
            case_id=case_id,
            documented_at=to_utc_datetime(start - 9e4),
            procedure=name + " + Maze" * has_maze,
            note=f"Patiënt Geheim{number} komt voor controle",
            surgeon=surgeon,
            scheduled_minutes=round(0.85 * expected_minutes),
            patient_key=f"sleutel{seed}-{number // 2}",
            attributes={
                "BMI": rng.normal(24 + 12 * is_obese, 1),
                "Leeftijd": f"{rng.integers(40, 90)} jaar",
                "dossier": f"X{number}Y",
            },
        )
        yield booking
        stop = start + 60 * minutes
        if with_codes:  # assigned after surgery
            procedure_codes = ["M1"] * has_maze + [CODES[name]]
            yield booking.model_copy(
                update={"documented_at": to_utc_datetime(stop + 9e4), "procedure_codes": procedure_codes}
            )
        times = {"anaesthesia_start": start, "anaesthesia_stop": stop}
        if with_phases:
            emergence_minutes = min((22 if is_obese else 7) * rng.lognormal(0, 0.3), 0.7 * minutes)
            times |= {"procedure_start": start + 12 * minutes, "procedure_finish": stop - 60 * emergence_minutes}
        for event, timestamp in times.items():
            yield EventRecord(
                case_id=case_id,
                name=event,
                documented_at=to_utc_datetime(timestamp),
                occurred_at=to_utc_datetime(timestamp),
            )


def generate_cases(count, seed, **options):
    return History.from_charts(build_charts(generate_records(count, seed, **options)).values()).cases


def fit_preop(training, *, quick=True, base=None, seed=0, **options):
    return PreopModel.fit(
        training, SPANS["anaesthesia"], seed=seed, quick=quick, base=base, on_progress=print, **options
    )


def compute_mean_error(estimates, cases):
    return np.abs(estimates.quantiles[:, MEDIAN_INDEX] - [case.minutes for case in cases]).mean()


def compute_coverage(estimates, cases):
    minutes = np.array([case.minutes for case in cases])
    return np.mean((estimates.quantiles[:, 1] <= minutes) & (minutes <= estimates.quantiles[:, -2]))
