"""What-if scenarios over a past period."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orcast.analytics.review.cases import group_cases_by_site
from orcast.analytics.scenarios.changes import PeriodSimulation
from orcast.analytics.scenarios.definition import Scenario
from orcast.charts.chart import build_charts
from orcast.common.errors import OrcastError
from orcast.config.sites import AdviceSettings
from orcast.schemas.record_files import write_records
from orcast.simulator.hospital import SITES, simulate
from tests.analytics.period_builders import SITE, make_case, make_history, run_scenario
from tests.streams.harness import SETTINGS

LATE_LIST = [make_case("A", 8.5, 12, due_hour=8), make_case("A", 12.5, 15), make_case("A", 15.5, 18)]
SHORT_LIST = [make_case("B", 8, 10)]


@pytest.fixture(scope="module")
def records():
    return [record for record in simulate(150, 3, rooms=8) if record.kind in ("case", "event")]


@pytest.fixture(scope="module")
def history(records):
    return make_history(group_cases_by_site(build_charts(records).values(), SITES)[0]["main"].performed, SITES["main"])


def get_totals(site):
    return tuple(
        site["scenario"][name] for name in ("case_count", "unplaced_case_count", "overtime_hours", "idle_hours")
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (4, 0, 2, 6.5)),
        ({"first_cases_on_time": True}, (4, 0, 1.5, 6)),
        ({"turnover_reduction_minutes": 15}, (4, 0, 1.5, 6.5)),
        ({"shift_ends": ["17:00"]}, (4, 0, 1, 7.5)),
        ({"closed_rooms": ["b"]}, (3, 1, 2, 0.5)),
        ({"closed_rooms": ["B"], "max_overtime_minutes": 300}, (4, 0, 4.5, 0.5)),
        ({"added_rooms": [{"name": "C"}]}, (4, 0, 0, 13)),
        ({"added_rooms": [{"name": "C", "services": ["Urology"]}]}, (4, 0, 2, 14.5)),
        ({"volume_increases": {"ent": 0.25}}, (5, 0, 2, 4)),
        ({"moved_blocks": [{"service": "ENT", "room": "B", "weekday": "Mon", "to_weekday": "Tue"}]}, (4, 0, 2, 6.5)),
    ],
)
def test_totals_match_manual_calculation(changes, expected):
    assert get_totals(run_scenario(LATE_LIST + SHORT_LIST, **changes)) == expected


@pytest.mark.parametrize(("match_services", "unplaced_count"), [(True, 1), (False, 0)])
def test_case_goes_only_to_room_with_its_service(match_services, unplaced_count):
    site = SITE.model_copy(update={"advice": AdviceSettings(match_services=match_services)})

    result = run_scenario([make_case("A", 8, 10, "Ophthalmology"), *SHORT_LIST], site, closed_rooms=["A"])

    assert result["scenario"]["unplaced_case_count"] == unplaced_count


def test_displaced_case_waits_for_its_surgeon():
    cases = [make_case("A", 8, 10, surgeon="s"), make_case("C", 10.5, 15, "Urology", surgeon="s"), *SHORT_LIST]

    assert run_scenario(cases, closed_rooms=["A"])["scenario"]["overtime_hours"] == pytest.approx(7 / 6)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"closed_rooms": ["Z"]}, "closed_rooms names 'Z', which no case has; expected one of A, B"),
        ({"added_rooms": [{"name": "a"}]}, "already exists"),
        ({"volume_increases": {"Eyes": 0.1}}, "volume_increases names 'Eyes'"),
        ({"moved_blocks": [{"service": "ENT", "room": "A", "weekday": "Fri"}]}, "no such case"),
        ({"site": "north"}, "site names 'north'"),
    ],
)
def test_unknown_name_is_refused(changes, cause):
    with pytest.raises(OrcastError, match=cause):
        run_scenario(LATE_LIST + SHORT_LIST, **changes)


@settings(max_examples=15)
@given(data=st.data())
def test_every_case_is_unplaced_or_alone_in_an_open_room(history, data):
    rooms = sorted({case.room for case in history.cases})
    scenario = Scenario(
        closed_rooms=data.draw(st.lists(st.sampled_from(rooms), unique=True)),
        added_rooms=data.draw(st.sampled_from([[], [{"name": "New"}]])),
        turnover_reduction_minutes=data.draw(st.sampled_from([0, 10, 90])),
        volume_increases=data.draw(st.sampled_from([{}, {history.cases[0].service: 0.5}])),
    )

    simulation = PeriodSimulation(history, scenario)

    room_days = [room_day for room_day, _ in simulation.iter_room_days()]
    placed_count = sum(len(room_day.cases) for room_day in room_days)
    assert placed_count + len(simulation.unplaced_cases) == len(history.cases) + simulation.added_case_count
    assert not {room_day.room for room_day in room_days if room_day.cases} & set(scenario.closed_rooms)
    for room_day in room_days:
        assert all(
            (first.room_out_time or 0) <= second.room_in_time + 0.01 for first, second in pairwise(room_day.cases)
        )


def test_baseline_matches_review(orcast, records, tmp_path):
    write_records(tmp_path / "records.jsonl", records)
    (tmp_path / "sites.toml").write_text(SETTINGS)
    (tmp_path / "scenario.toml").write_text('closed_rooms = ["OR 2"]')
    inputs = (tmp_path / "records.jsonl", "--config", tmp_path / "sites.toml")

    orcast("scenario", *inputs, "--scenario", tmp_path / "scenario.toml", "--out", tmp_path / "scenario")
    orcast("review", *inputs, "--out", tmp_path / "review")

    baseline = json.loads((tmp_path / "scenario/scenario.json").read_text())["sites"]["main"]["baseline"]
    overall = json.loads((tmp_path / "review/review.json").read_text())["sites"]["main"]["overall"]
    assert baseline["case_count"] == overall["cases"]
    assert baseline["overtime_hours"] == pytest.approx(overall["overtime_hours"], abs=0.01)
    assert baseline["idle_hours"] == pytest.approx(overall["idle_hours"], abs=0.01)


def test_later_shift_covers_the_room_that_runs_late():
    cases = [make_case("OR 1", 8, 18), make_case("OR 2", 8, 12)]
    early_shift, late_shift = ({"count": 1, "start": "08:00", "end": end} for end in ("12:00", "17:00"))

    site = run_scenario(
        cases, roster=[{"count": 2, "start": "08:00", "end": "16:00"}], new_roster=[early_shift, late_shift]
    )

    totals = {metric: (row["baseline"], row["scenario"]) for metric, row in site["staffing"].items()}
    assert totals == {"rostered_hours": (16, 13), "uncovered_hours": (2, 1), "cost_hours": (19.5, 14.75)}
