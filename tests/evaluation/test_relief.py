"""Scoring assignments, the shift-end baseline, the day plan, and the commands that take a roster."""

import json

import numpy as np
import pytest

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.evaluation.relief import ReliefScore, relieve_at_shift_ends, score_assignments
from orcast.optimization.staff.day_plan import RoomDay, plan_assignments
from orcast.optimization.staff.providers import group_shifts
from orcast.schemas.record_files import write_records
from orcast.schemas.staff import Assignment
from tests.builders import make_booking, make_event
from tests.optimization.staff_builders import make_roster, make_shift
from tests.site_builders import SITE, parse_local_datetime, parse_local_time

# Two cases, from 12:00 to 13:00 and from 13:30 to 17:00.
RECORDS = [
    record
    for case_id, start, stop in (("first", 0, 60), ("second", 90, 300))
    for record in (
        make_booking(case_id=case_id, room="OR 1", scheduled_minutes=stop - start),
        make_event("anaesthesia_start", start, case_id=case_id),
        make_event("anaesthesia_stop", stop, case_id=case_id),
    )
]
CASES = History.from_charts(build_charts(RECORDS).values()).cases
SHIFTS = group_shifts([make_roster(make_shift("a", "15:00"), make_shift("b", "21:00", "12:30"))], SITE.staffing)


@pytest.fixture
def roster_arguments(small_model, tmp_path):
    write_records(tmp_path / "records.jsonl", RECORDS)
    (tmp_path / "sites.toml").write_text('[sites.main]\ntimezone = "America/Chicago"\n')
    (tmp_path / "roster.csv").write_text("name,start,end\na,07:00,15:00\nb,12:30,21:00\n")
    return [
        *(tmp_path / "records.jsonl", "--model", small_model),
        *("--config", tmp_path / "sites.toml", "--roster", tmp_path / "roster.csv"),
    ]


@pytest.mark.parametrize(
    ("end_of_a", "start_of_b", "expected_score"),
    [
        ("13:15", "13:15", ReliefScore(0, 0, 0)),
        ("15:20", "15:20", ReliefScore(20, 1, 0)),
        ("15:00", "15:10", ReliefScore(0, 1, 10)),
        ("18:00", "18:00", ReliefScore(120, 0, 0)),
    ],
)
def test_score_counts_overtime_handoffs_and_gaps(end_of_a, start_of_b, expected_score):
    assignments = [
        Assignment(
            site="main", staff_id=name, room="OR 1", start=parse_local_datetime(start), end=parse_local_datetime(end)
        )
        for name, start, end in (("a", "12:00", end_of_a), ("b", start_of_b, "19:00"))
    ]

    assert score_assignments(CASES, assignments, SHIFTS) == expected_score


def test_baseline_hands_over_at_the_shift_end():
    assert score_assignments(CASES, relieve_at_shift_ends(CASES, SHIFTS), SHIFTS) == ReliefScore(0, 1, 0)


def test_day_plan_puts_the_late_shift_in_the_late_room():
    rooms = [
        RoomDay(name, parse_local_time("08:00"), np.full(4, parse_local_time(end)), [None])
        for name, end in (("OR 1", "17:00"), ("OR 2", "14:00"), ("OR 3", "20:00"))
    ]

    plan = plan_assignments(rooms, make_roster(make_shift("a", "15:00"), make_shift("b", "18:00")), SITE.staffing)

    assert [row.name for row in plan] == ["b", "a", None]


def test_replay_ends_an_open_assignment_at_until(orcast, roster_arguments, tmp_path):
    path = tmp_path / "assignments.jsonl"

    orcast(
        "replay",
        *roster_arguments,
        "--out",
        tmp_path / "out.jsonl",
        "--assignments",
        path,
        "--until",
        "2027-03-02T22:02Z",
    )

    last_assignment = json.loads(path.read_text().splitlines()[-1])
    assert (last_assignment["staff_id"], last_assignment["end"]) == ("b", "2027-03-02T22:02:00Z")


def test_evaluate_compares_policies_at_each_handoff_cost(orcast, roster_arguments, tmp_path):
    orcast("evaluate", *roster_arguments, "--out", tmp_path / "report", "--no-lightgbm")

    comparisons = json.loads((tmp_path / "report" / "report.json").read_text())["relief"]["comparisons"]
    assert [row["policies"]["shift_end"]["cost_minutes"] for row in comparisons] == [10, 30, 60]
    assert "What would the relief advice have saved?" in (tmp_path / "report" / "report.html").read_text()
