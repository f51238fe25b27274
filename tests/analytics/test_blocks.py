"""Block schedules, their usage, and the recommended changes."""

import json
from collections import Counter
from datetime import time

import numpy as np
import pytest

from orcast.analytics.blocks.allocation import recommend_allocation
from orcast.analytics.blocks.upcoming import forecast_upcoming_blocks
from orcast.analytics.blocks.usage import infer_blocks, match_blocks, summarize_blocks
from orcast.common.errors import OrcastError
from orcast.connectors.block_schedule import read_block_schedule
from orcast.schemas.blocks import Block
from tests.analytics.period_builders import make_case, make_history

THURSDAY = 3
WEEK_COUNT = 16


def make_weekly_cases(end_hours, room="5", weekday=THURSDAY):
    return [make_case(room, 8, end, day_offset=7 * week + weekday) for week, end in enumerate(end_hours)]


def read_blocks(tmp_path, text):
    (tmp_path / "blocks.csv").write_text(text)
    return read_block_schedule(tmp_path / "blocks.csv")[None]


@pytest.mark.parametrize(
    "text",
    [
        'room,weekday,weeks,start,end,service\n5,Thursday,"1,3",07:30,15:00,ENT\n',
        "Blocks 2027\n\nOR;Day;Weeks of the month;Hours;Specialty\n5;THURS;1st & 3rd;0730-1500;ENT\n",
        "Theatre\tDay of week\tWeek\tTime\tService\n5\tThursdays\t1 and 3\t7:30 AM to 3:00 PM\tENT\n",
    ],
)
def test_sheet_variants_give_same_block(tmp_path, text):
    assert read_blocks(tmp_path, text) == [Block("5", THURSDAY, "ENT", weeks=(1, 3), start=time(7, 30), end=time(15))]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("5,T,all,AM,ENT", "row 2: weekday is 'T'"),
        ("5,Mon,6,AM,ENT", "row 2: weeks is '6'"),
        ("5,Mon,all,8-3,ENT", "row 2: the end, 03:00, is not after the start"),
        ("5,Mon,all,late,ENT", "row 2: hours is 'late'"),
        ("5,Mon,all,AM,", "row 2: a block needs a room, and a service or a surgeon"),
    ],
)
def test_invalid_cell_is_named(tmp_path, row, cause):
    with pytest.raises(OrcastError, match=cause):
        read_blocks(tmp_path, f"room,weekday,weeks,hours,service\n{row}\n")


def test_overlapping_blocks_are_refused():
    blocks = [Block("5", THURSDAY, "ENT"), Block("5", THURSDAY, "Urology", start=time(12))]

    with pytest.raises(OrcastError, match="overlapping blocks in room '5' on Thursday"):
        match_blocks(blocks, make_history(make_weekly_cases([12])))


def test_surgeon_block_takes_main_service():
    history = make_history([make_case("OR 5", 8, 12, surgeon="staff-1")])

    [block] = match_blocks([Block("or5", 0, surgeon="Ida Blarg", surgeon_pseudonym="staff-1")], history)

    assert (block.room, block.service) == ("OR 5", "ENT")


def test_usage_partitions_allocated_hours():
    cases = [make_case("5", 8, 9), make_case("5", 9.5, 10.5, "Urology"), make_case("5", 15, 17)]

    [usage] = summarize_blocks([Block("5", 0, "ENT")], make_history(cases), include_surgeons=False)

    expected = {"allocated": 8, "used": 2, "used_by_others": 1.5, "unused": 4.5, "usable": 4.5, "overrun": 1, "case": 3}
    assert {name: usage[f"{name}_hours"] for name in expected} == expected


def test_day_with_two_services_is_inferred_as_two_blocks():
    history = make_history([make_case("5", 8, 12), make_case("5", 12.5, 16, "Urology")])

    assert infer_blocks(history) == [Block("5", 0, "ENT", end=time(12)), Block("5", 0, "Urology", start=time(12))]


def test_unused_afternoon_is_released():
    history = make_history(make_weekly_cases(11 + np.arange(WEEK_COUNT) % 3 / 4))

    [change] = recommend_allocation(infer_blocks(history), history)["changes"]

    assert (change["action"], change["saving"].value) == ("Release ENT's Thursday afternoon in Room 5", 4)


def test_regular_overrun_gets_more_hours():
    history = make_history(make_weekly_cases(18 + np.arange(WEEK_COUNT) % 3 / 4))

    [change] = recommend_allocation(infer_blocks(history), history)["changes"]

    assert (change["action"], change["saving"].value) == ("Give ENT 2 more hours on Thursday", 3.5)


def test_saving_is_measured_on_later_weeks_only():
    history = make_history(make_weekly_cases([11, 11.5] * 6 + [16] * 4))

    assert recommend_allocation(infer_blocks(history), history)["saving"].value == -7


def test_noise_around_best_allocation_is_rarely_acted_on():
    generator = np.random.default_rng(0)
    histories = [make_history(make_weekly_cases(generator.normal(15.3, 2, 12).clip(9, 22))) for _ in range(60)]

    change_counts = [len(recommend_allocation(infer_blocks(history), history)["changes"]) for history in histories]

    assert sum(change_counts) <= 1


@pytest.mark.parametrize(("notice_days", "is_likely_unused"), [(20, True), (2, False)])
def test_empty_upcoming_block_is_unused_unless_it_usually_fills_late(notice_days, is_likely_unused):
    cases = [make_case("5", 8, 9, day_offset=7 * week, notice_days=20) for week in range(8)]
    cases += [make_case("5", 9.5, 16, day_offset=7 * week, notice_days=notice_days) for week in range(8)]
    history = make_history(cases)

    upcoming, _ = forecast_upcoming_blocks(infer_blocks(history), history, [], now=cases[-1].room_out_time)

    assert (upcoming.unused_probability > 0.7) == is_likely_unused


def test_case_hours_match_separate_calculation(orcast, tmp_path):
    (tmp_path / "sites.toml").write_text('[sites.main]\ntimezone = "UTC"\nshift_ends = ["16:00"]\n')
    generator = np.random.default_rng(1)
    lines = ["Case,Room,Service,Wheels in,Wheels out"]
    expected_hours = Counter()
    for index, (day, room) in enumerate((day, room) for day in (4, 5, 11, 12, 18, 19) for room in "AB"):
        service, hours = generator.choice(["ENT", "Urology"]), generator.integers(2, 7)
        lines.append(f"{index},{room},{service},2027-01-{day:02} 08:00,2027-01-{day:02} {8 + hours}:00")
        expected_hours[room, "monday" if day % 7 == 4 else "tuesday", service] += hours
    (tmp_path / "cases.csv").write_text("\n".join(lines))

    orcast("review", tmp_path / "cases.csv", "--config", tmp_path / "sites.toml", "--out", tmp_path / "review")

    blocks = json.loads((tmp_path / "review/review.json").read_text())["sites"]["main"]["blocks"]
    expected = [expected_hours[block["room"], block["weekday"], block["service"]] for block in blocks]
    assert len(blocks) == 4
    assert [block["case_hours"] for block in blocks] == expected
