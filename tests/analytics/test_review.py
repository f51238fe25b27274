"""The review's metrics, staffing recommendation and output files."""

import json
from datetime import date, datetime, time, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import orcast as api
from orcast.analytics.review.cases import PerformedCase, build_room_days
from orcast.analytics.review.estimators import estimate_median, estimate_nonnegative_mean
from orcast.analytics.review.staffing import recommend_staffing
from orcast.config.sites import Site

SETTINGS = '[sites.main]\ntimezone = "America/Chicago"\nshift_ends = ["15:00", "17:00"]\n'
STAFFED_HOURS_SETTINGS = SETTINGS + '[sites.main.rooms."OR 2"]\nstaffed_hours = ["08:00", "12:00"]\n'
SITE = Site(timezone="America/Chicago", shift_ends=["15:00", "17:00"])
MONDAY = date(2027, 3, 1)
MARKUP = "=1+1<img src=x onerror=alert(1)>"

ONE_DAY_CSV = """Case,Room,Service,Surgeon,Procedure,Scheduled start,Scheduled minutes,Wheels in,Wheels out,Cancelled
1,OR 1,Eyes,S1,Cataract,2027-03-01 08:00,60,2027-03-01 08:05,2027-03-01 09:00,no
2,OR 1,Eyes,S1,Cataract,2027-03-01 09:30,60,2027-03-01 09:20,2027-03-01 11:00,no
3,OR 1,Eyes,S1,Cataract,2027-03-01 13:00,120,2027-03-01 13:00,2027-03-01 16:30,no
4,OR 2,Bones,S2,Knee,2027-03-01 08:00,120,2027-03-01 08:06,2027-03-01 10:00,no
5,OR 2,Bones,S2,Knee,2027-03-01 10:30,120,2027-03-01 10:40,2027-03-01 12:00,no
6,OR 2,Bones,S2,Knee,2027-03-01 13:00,120,,,yes
"""


@pytest.fixture
def run_review(orcast, tmp_path):
    """A function that runs `orcast review` on CSV text, and returns the contents of review.json."""

    def review_csv(csv_text=ONE_DAY_CSV, *options, settings_text=SETTINGS):
        orcast("review", *write_inputs(tmp_path, csv_text, settings_text), *options)
        return json.loads((tmp_path / "review" / "review.json").read_text())

    return review_csv


def write_inputs(directory, csv_text, settings_text=SETTINGS):
    """Write day.csv and sites.toml to `directory`, and return the arguments of `orcast review` for them."""
    (directory / "day.csv").write_text(csv_text)
    (directory / "sites.toml").write_text(settings_text)
    return directory / "day.csv", "--config", directory / "sites.toml", "--out", directory / "review"


def test_overall_metrics_equal_hand_calculation(run_review):
    site = run_review()["sites"]["main"]

    assert (site["first_case_on_time"], site["turnover_median_minutes"], site["overtime_hours"]) == (0.5, 30, 1.5)
    values = {name: estimate["value"] for name, estimate in site["overall"].items() if isinstance(estimate, dict)}
    case_minutes = 55 + 100 + 120 + 114 + 80
    assert values == pytest.approx(
        {
            "utilisation": case_minutes / 840,
            "adjusted_utilisation": (case_minutes + 60) / 840,
            "first_cases_on_time": 0.5,
            "turnover": 30,
            "overtime": 45,
            "idle": (840 - case_minutes - 60) / 2,
            "cancelled": 1 / 6,
            "booking_error": (5 + 40 + 90 + 6 + 40) / 5,
            "booking_bias": (-5 + 40 + 90 - 6 - 40) / 5,
        },
        abs=1e-5,
    )


def test_single_observation_has_no_interval(run_review):
    service = run_review()["sites"]["main"]["by"]["service"][1]

    assert (service["name"], service["cases"]) == ("Eyes", 3)
    assert service["overtime"] == {"value": 90, "low": None, "high": None, "sample": 1}


def test_surgeons_are_omitted_by_default(run_review, tmp_path):
    review = run_review(ONE_DAY_CSV.replace("S1", "Dr Okafor"))

    assert "surgeon" not in review["sites"]["main"]["by"]
    assert "Okafor" not in json.dumps(review)
    assert "By surgeon" not in (tmp_path / "review" / "review.html").read_text()


def test_surgeons_option_groups_by_source_name(run_review):
    review = run_review(ONE_DAY_CSV.replace("S1", "Dr Okafor"), "--surgeons")

    groups = review["sites"]["main"]["by"]["surgeon"]
    assert [(group["name"], group["cases"]) for group in groups] == [("Dr Okafor", 3), ("S2", 2)]


def test_unknown_site_error_reports_cause(orcast, tmp_path):
    result = orcast("review", *write_inputs(tmp_path, ONE_DAY_CSV), "--site", "east", fails=True)

    assert "no site 'east'" in result.output
    assert not (tmp_path / "review").exists()


def test_night_emergency_is_out_of_hours_work(run_review):
    rows = "1,OR 1,2027-03-01 08:00,2027-03-01 14:40\n2,OR 1,2027-03-01 22:30,2027-03-02 01:00\n"

    site = run_review("Case,Room,Wheels in,Wheels out\n" + rows)["sites"]["main"]

    assert (site["overtime_hours"], site["out_of_hours_hours"]) == (0, 2.5)


def test_undated_table_gives_booking_error_by_group(run_review):
    rows = "Eyes,S1,60,70\nEyes,S1,60,80\nBones,S2,120,90\n"

    review = run_review("Service,Surgeon,Booked minutes,Actual minutes\n" + rows, "--surgeons")

    groups = review["sites"]["main"]["by"]
    assert [group["booking_bias"]["value"] for group in groups["service"] + groups["surgeon"]] == [-30, 15, 15, -30]
    assert review["first_day"] is None


def test_overtime_is_unknown_without_rooms(run_review):
    review = run_review("Case,Wheels in,Wheels out\n1,2027-03-01 08:00,2027-03-01 18:00\n")

    assert review["sites"]["main"]["overtime_hours"] is None
    assert "gives the room" in review["notes"][0]


def test_only_shortened_bookings_count_as_freed_hours(run_review):
    rows = "".join(
        f"{room},{procedure},120,2027-03-0{day} 08:00,2027-03-0{day} {hour}:0{day - 1}\n"
        for room, procedure, hour in ((1, "Knee", "13"), (2, "Cataract", "09"))
        for day in range(1, 6)
    )

    [finding] = run_review("Room,Procedure,Booked minutes,Wheels in,Wheels out\n" + rows)["worth_changing"]

    assert finding["hours_a_week"] == pytest.approx(5 * 58 / 60, abs=1e-4)


def test_room_that_is_never_on_time_is_named(run_review):
    rows = "".join(f"OR 7,2027-03-0{day},08:00,08:20,13:00\n" for day in range(1, 4))

    site = run_review("Room,Date,Scheduled start,Wheels in,Wheels out\n" + rows)["sites"]["main"]

    assert site["late_rooms"] == ["OR 7 started 0% of its 3 first cases on time, and was usually 20 minutes late."]


def test_unreadable_row_is_reported_on_page(run_review, tmp_path):
    review = run_review(ONE_DAY_CSV.replace("2027-03-01 16:30", "2027-02-01 16:30"))

    assert review["sites"]["main"]["cases"] == 4
    assert "1 left out" in (tmp_path / "review" / "review.html").read_text()


def test_evening_only_case_counts_overtime_from_first_shift_end(run_review):
    review = run_review("Case,Room,Wheels in,Wheels out\n1,OR 1,2027-03-01 16:00,2027-03-01 18:00\n")

    assert review["sites"]["main"]["overtime_hours"] == 3


def test_idle_time_ends_with_staffed_hours(run_review):
    site = run_review(settings_text=STAFFED_HOURS_SETTINGS)["sites"]["main"]

    assert site["by"]["room"][1]["idle"]["value"] == 6


def test_utilisation_interval_is_clipped_at_one(run_review):
    site = run_review(settings_text=STAFFED_HOURS_SETTINGS)["sites"]["main"]

    assert site["overall"]["adjusted_utilisation"]["high"] == 1


def test_spelling_variants_form_one_group(run_review):
    assert run_review(ONE_DAY_CSV.replace("3,OR 1,Eyes", "3,or  1,EYES.")) == run_review()


def test_command_error_names_option(orcast, tmp_path):
    arguments = write_inputs(tmp_path, ONE_DAY_CSV.replace("2027-03-01", "03/01/2027"))

    assert "--dates day-first" in orcast("review", *arguments, fails=True).output


@pytest.mark.parametrize("function_name", ["review", "train", "read_records"])
def test_python_error_names_keyword(tmp_path, function_name):
    write_inputs(tmp_path, ONE_DAY_CSV.replace("2027-03-01", "03/01/2027"))

    with pytest.raises(api.OrcastError, match='dates="day-first"'):
        list(getattr(api, function_name)(tmp_path / "day.csv", config=tmp_path / "sites.toml"))


def recommend_monday_staffing(site, room_count, late_counts):
    """Recommend staffing for consecutive Mondays, on which `late_counts` rooms end at 17:00 and the rest at 14:00."""
    cases = []
    for week, late_count in enumerate(late_counts):
        day = MONDAY - timedelta(weeks=len(late_counts) - 1 - week)
        for index in range(room_count):
            start, end = (site.to_timestamp(day, time(hour)) for hour in (8, 17 if index < late_count else 14))
            cases.append(PerformedCase(day, f"OR {index}", "", "", "", None, None, start, end))
    return recommend_staffing(build_room_days(cases, site, time(8)), site, time(8))


def test_staffing_is_evaluated_on_holdout_weeks():
    recommendation = recommend_monday_staffing(SITE, room_count=4, late_counts=[2, 2, 2, 1])

    levels = [(level.until.hour, level.rooms, level.days) for level in recommendation.needs]
    assert levels == [(15, 4, 3), (17, 2, 3), (19, 0, 3)]
    assert recommendation.savings.against_none_late.value == pytest.approx(2 * 1.75 - 2)
    assert recommendation.savings.against_all_late.value == pytest.approx(6 - 2)


@given(st.lists(st.integers(0, 5), min_size=3, max_size=3), st.sampled_from([0.5, 1.75, 4.0]))
@settings(max_examples=30)
def test_recommended_room_count_minimises_cost(late_counts, overtime_cost):
    site = Site(timezone="America/Chicago", shift_ends=["15:00", "17:00"], advice={"overtime_cost": overtime_cost})
    costs = [
        sum(max(staffed - busy, 0) + overtime_cost * max(busy - staffed, 0) for busy in late_counts)
        for staffed in range(6)
    ]

    room_count = recommend_monday_staffing(site, 5, late_counts).needs[1].rooms

    assert costs[room_count] == min(costs)


@pytest.mark.parametrize("statistic", ["median", "weighted mean"])
def test_small_sample_intervals_cover_true_value(statistic):
    rng = np.random.default_rng(0)
    samples = rng.normal(40, 10, (200, 8)).tolist()
    weights = rng.uniform(300, 600, 8).tolist()

    estimates = [
        estimate_median(values) if statistic == "median" else estimate_nonnegative_mean(values, weights)
        for values in samples
    ]

    assert np.mean([estimate.low <= 40 <= estimate.high for estimate in estimates]) >= 0.9


@pytest.mark.reference
def test_metrics_equal_independent_calculation_on_reference_data(reference_data, tmp_path):
    path = reference_data / "room_days" / "listed_test.jsonl"
    records = pd.read_json(path, lines=True, dtype=False)
    bookings = records[records.kind == "case"].groupby("case_id")[["site", "room", "scheduled_start"]].last()
    times = records[records.kind == "event"].pivot(index="case_id", columns="name", values="occurred_at")
    cases = bookings.join(times)
    for name in ("scheduled_start", "anaesthesia_start", "anaesthesia_stop"):
        cases[name] = pd.to_datetime(cases[name], utc=True).dt.tz_convert("Europe/Berlin").dt.tz_localize(None)
    cases = cases.assign(day=cases.anaesthesia_start.dt.normalize()).sort_values("anaesthesia_start")
    section = '[sites.{}]\ntimezone = "Europe/Berlin"\nshift_ends = ["15:30"]\n'
    (tmp_path / "sites.toml").write_text("".join(map(section.format, cases.site.unique())))

    review = api.review(path, config=tmp_path / "sites.toml")
    assert len(review["sites"]) == 7
    for name, site_cases in cases.groupby("site"):
        days = site_cases.groupby(["room", "day"])
        first_cases = days.head(1)
        gaps = (site_cases.anaesthesia_start - days.anaesthesia_stop.shift()).dt.total_seconds() / 60
        overtime_hours = (
            days.anaesthesia_stop.max() - days.day.first() - timedelta(hours=15.5)
        ).dt.total_seconds() / 3600
        site = review["sites"][name]
        is_on_time = first_cases.anaesthesia_start <= first_cases.scheduled_start + timedelta(minutes=5)
        assert site["first_case_on_time"] == pytest.approx(is_on_time.mean(), abs=1e-5)
        assert site["turnover_median_minutes"] == pytest.approx(gaps[gaps.between(0, 90)].median(), abs=1e-5)
        hours_to_last_case = overtime_hours.clip(lower=0).sum()
        if site["out_of_hours_hours"]:
            assert site["overtime_hours"] + site["out_of_hours_hours"] <= hours_to_last_case + 1e-4
        else:
            assert site["overtime_hours"] == pytest.approx(hours_to_last_case, abs=1e-5)

        opening_times = site_cases.day + pd.Timedelta(site["opening"])
        shift_ends = site_cases.day + timedelta(hours=15.5)
        busy_time = site_cases.anaesthesia_stop.clip(opening_times, shift_ends) - site_cases.anaesthesia_start.clip(
            opening_times, shift_ends
        )
        staffed_time = (shift_ends - opening_times)[first_cases.index][
            first_cases.anaesthesia_start < shift_ends[first_cases.index]
        ]
        assert site["overall"]["utilisation"]["value"] == pytest.approx(busy_time.sum() / staffed_time.sum(), abs=1e-5)


@pytest.fixture(scope="module")
def six_week_review(tmp_path_factory):
    """The output directory of a review of two rooms. One room's name is `MARKUP`."""
    rng = np.random.default_rng(1)
    rows = []
    for day in pd.bdate_range(MONDAY, periods=30):
        for room, procedure, minutes in ((MARKUP, "Knee", 130), ("2", "Cataract", 70)):
            room_in = datetime.combine(day, time(8)) + timedelta(minutes=int(rng.integers(0, 25)))
            for index in range(3):
                room_out = room_in + timedelta(minutes=int(rng.normal(minutes, 15)))
                rows.append([room, procedure, datetime.combine(day, time(8 + 2 * index)), 90, room_in, room_out])
                room_in = room_out + timedelta(minutes=int(rng.integers(15, 70)))
    columns = ["Room", "Procedure", "Scheduled start", "Scheduled minutes", "Wheels in", "Wheels out"]
    directory = tmp_path_factory.mktemp("six_weeks")
    (directory / "sites.toml").write_text(SETTINGS)
    api.review(pd.DataFrame(rows, columns=columns), config=directory / "sites.toml").save(directory / "review")
    return directory / "review"


@pytest.fixture
def review_page(page, six_week_review):
    page.goto((six_week_review / "review.html").as_uri())
    return page


def test_booking_biases_are_sorted_by_total_hours(six_week_review):
    site = json.loads((six_week_review / "review.json").read_text())["sites"]["main"]

    assert [row["procedure"] for row in site["worst_booked"]] == ["Knee", "Cataract"]


def test_workbook_stores_formula_like_name_as_string(six_week_review):
    cells = {cell.value: cell for cell in openpyxl.load_workbook(six_week_review / "review.xlsx")["By room"]["B"]}

    assert cells[MARKUP].data_type == "s"


@pytest.mark.browser
def test_page_shows_top_three_findings(review_page):
    assert review_page.locator(".changes li").count() == 3


@pytest.mark.browser
def test_page_renders_markup_as_text(review_page):
    assert review_page.get_by_role("rowheader", name=MARKUP).count() == 1
    assert review_page.get_by_role("img").count() == 4  # only the trend plots


@pytest.mark.browser
def test_page_fits_phone_width(review_page):
    review_page.set_viewport_size({"width": 375, "height": 700})

    assert review_page.evaluate("document.documentElement.scrollWidth") <= 375


@pytest.mark.browser
def test_tables_fit_printed_page(review_page):
    script = "tables => tables.map(table => table.checkVisibility() && table.getBoundingClientRect().right <= 688)"

    review_page.emulate_media(media="print")
    review_page.set_viewport_size({"width": 688, "height": 1000})  # A4 minus its margins

    assert all(review_page.locator("table").evaluate_all(script))
