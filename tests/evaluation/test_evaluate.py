import json
import shutil
from contextlib import closing
from datetime import date, datetime
from functools import partial
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import orcast
import orcast as api
from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.evaluation.report import subprocesses
from orcast.evaluation.report.verdicts import build_room_verdict
from orcast.evaluation.scores import LEVELS
from orcast.schemas.record_files import read_records, write_records
from orcast.simulator.hospital.scheduling import simulate

MARKUP = "<img src=x onerror=alert(1)>"
SETTINGS = """
[sites.main]
timezone = "America/Chicago"
shift_ends = ["15:00", "17:00"]

[evaluation]
relief_share = 0.5
input_cases = 40
room_days = 2
"""


@pytest.fixture(scope="module")
def evaluation_directory(orcast, small_model, tmp_path_factory):
    """The report and a replay of later cases from the small model's simulated hospital."""
    directory = tmp_path_factory.mktemp("evaluate")
    write_records(
        directory / "records.jsonl",
        (
            record.model_copy(update={"service": MARKUP}) if getattr(record, "service", "") == "Urology" else record
            for record in simulate(200, 2, start=date(2027, 6, 1))
        ),
    )
    (directory / "sites.toml").write_text(SETTINGS)
    common_arguments = [directory / "records.jsonl", "--model", small_model, "--config", directory / "sites.toml"]
    orcast("evaluate", *common_arguments, "--out", directory / "report")
    orcast("replay", *common_arguments, "--every", 5, "--out", directory / "forecasts.jsonl")
    return directory


@pytest.fixture(scope="module")
def report(evaluation_directory):
    return json.loads((evaluation_directory / "report" / "report.json").read_text())


@pytest.fixture(scope="module")
def replay_forecasts(evaluation_directory):
    """The replay's forecasts for cases whose start was documented, each with its actual remaining minutes."""
    cases = History.from_charts(build_charts(read_records(evaluation_directory / "records.jsonl")).values()).cases
    stop_times = {case.chart.case_id: case.stop for case in cases}
    charts = {case.chart.case_id: case.chart for case in cases}
    forecasts = [json.loads(line) for line in (evaluation_directory / "forecasts.jsonl").read_text().splitlines()]
    for forecast in forecasts:
        forecast["as_of"] = datetime.fromisoformat(forecast["as_of"]).astimezone(ZoneInfo("America/Chicago"))
        forecast["actual_minutes"] = (stop_times.get(forecast["case_id"], 0) - forecast["as_of"].timestamp()) / 60
    return [
        forecast
        for forecast in forecasts
        if forecast["actual_minutes"] > 0
        and "anaesthesia_start" in charts[forecast["case_id"]].get_milestones(forecast["as_of"].timestamp())
    ]


@pytest.fixture
def run_evaluate(orcast, small_model, tmp_path):
    def evaluate_records(records, *arguments, fails=False):
        write_records(tmp_path / "records.jsonl", records)
        command = ["evaluate", tmp_path / "records.jsonl", "--model", small_model, "--out", tmp_path / "report"]
        result = orcast(*command, *arguments, fails=fails)
        return result.output if fails else json.loads((tmp_path / "report" / "report.json").read_text())

    return evaluate_records


def test_model_scores_match_replay(report, replay_forecasts):
    errors = np.array(
        [np.subtract(forecast["remaining_quantiles"], forecast["actual_minutes"]) for forecast in replay_forecasts]
    )
    expected_crps = 2 * np.maximum(-LEVELS * errors, (1 - LEVELS) * errors).mean()
    expected_coverage = np.mean((errors[:, 1] <= 0) & (errors[:, 17] >= 0))

    model_scores = report["forecasters"]["model"]["clock"]

    assert model_scores["forecasts"] == len(replay_forecasts)
    assert model_scores["crps"]["value"] == pytest.approx(expected_crps, abs=0.01)
    assert model_scores["coverage"]["value"] == pytest.approx(expected_coverage, abs=0.002)


def test_model_significantly_beats_booking_baseline(report):
    assert report["forecasters"]["booking"]["clock"]["model_gain"]["low"] > 0


def test_held_out_report_has_no_warnings(report):
    assert report["warnings"] == []


@pytest.fixture(scope="module")
def decision_forecasts(replay_forecasts):
    """The forecasts made one hour before the 15:00 shift end."""
    return [forecast for forecast in replay_forecasts if forecast["as_of"].strftime("%H:%M") == "14:00"]


def test_overrun_section_has_each_decision_horizon(report):
    shift = report["overruns"][0]

    assert shift["shift_end"] == "15:00"
    assert [decision["hours_before"] for decision in shift["decisions"]] == [1, 2, 3, 4]


def test_overrun_confusion_matrix_matches_replay_flags(report, decision_forecasts):
    outcomes = [(forecast["overruns"][0]["flag"], forecast["actual_minutes"] > 60) for forecast in decision_forecasts]

    matrix = report["overruns"][0]["decisions"][0]["forecasters"]["model"]

    assert matrix["true_positive"] == outcomes.count((True, True))
    assert matrix["false_positive"] == outcomes.count((True, False))
    assert matrix["false_negative"] == outcomes.count((False, True))
    assert matrix["true_negative"] == outcomes.count((False, False))


def test_hours_avoided_scales_with_additional_true_positives(report, decision_forecasts):
    overtime_minutes = np.array([forecast["actual_minutes"] - 60 for forecast in decision_forecasts])
    mean_overtime_hours = overtime_minutes[overtime_minutes > 0].mean() / 60
    shift = report["overruns"][0]
    matrices = shift["decisions"][0]["forecasters"]
    additional_count = matrices["model"]["true_positive"] - matrices["naive"]["true_positive"]

    hours_avoided = shift["overtime"]["forecasters"]["model"]["hours_avoided"]

    assert additional_count != 0
    assert hours_avoided == pytest.approx(0.5 * additional_count * mean_overtime_hours, abs=1e-3)


def test_ablation_measures_every_input_kind(report):
    ablation = report["inputs"]

    assert ablation["crps_without_feeds"] > ablation["crps"]
    assert all(kind["lost_without"]["value"] != 0 for kind in ablation["kinds"].values())
    assert len(ablation["kinds"]) == 7


@pytest.mark.parametrize("grouping", ["service", "urgency", "expected_length", "procedure"])
def test_calibration_groups_partition_cases(report, grouping):
    groups = report["calibration"]["groups"][grouping]

    assert len(groups) > 1
    assert sum(group["cases"] for group in groups) == report["calibration"]["overall"]["cases"]


def test_error_is_lower_after_surgery_than_during(report):
    _, during_surgery, after_surgery = report["calibration"]["groups"]["phase"]

    assert after_surgery["crps"] < during_surgery["crps"] / 2


def test_rooms_section_covers_configured_days(report):
    assert report["rooms"]["days"] == 2
    assert report["rooms"]["end_of_day"]["room_days"] > 5


def test_sections_from_subprocesses_equal_those_computed_in_process(model, evaluation_directory, monkeypatch):
    evaluate = partial(
        orcast.evaluate,
        list(simulate(40, 3, rooms=5)),
        model,
        config=evaluation_directory / "sites.toml",
        lightgbm=False,
    )
    expected = evaluate()
    monkeypatch.setattr(subprocesses, "should_use_subprocess", lambda case_count: True)

    report = evaluate()

    assert report["advice"]["days"] > 0
    assert report["rooms"]["days"] > 0
    assert report == expected


def test_overrun_sentence_has_horizon_and_baseline(report):
    shift = report["rooms"]["shifts"][0] | {"too_few": False}

    sentence = build_room_verdict(report["rooms"] | {"shifts": [shift]}, decision_hours=2).points[-1]

    assert sentence.startswith(f"Asked 2 hours ahead, it foresaw {shift['model']['caught']} of")
    assert f"The shifted schedule foresaw {shift['shifted_schedule']['caught']}," in sentence


def test_report_contains_no_patient_data(evaluation_directory):
    bookings = [record for record in read_records(evaluation_directory / "records.jsonl") if record.kind == "case"]
    private_values = {
        value
        for booking in bookings
        for value in (booking.patient_key, booking.procedure, booking.diagnosis, booking.note)
    }

    text = "".join(path.read_text() for path in (evaluation_directory / "report").iterdir())

    assert not [value for value in private_values if value and len(value) > 6 and value in text]


@pytest.fixture(scope="module")
def training_records(small_model):
    return [record for record in read_records(small_model.parent / "records.jsonl") if int(record.case_id[3:]) <= 15]


def test_in_sample_report_is_unproven_with_warning(run_evaluate, training_records, tmp_path):
    report = run_evaluate(training_records)

    assert report["verdict"]["grade"] == "unproven"
    assert "trained on all of these cases" in (tmp_path / "report" / "report.html").read_text()


def test_training_cases_are_excluded_when_held_out_cases_exist(run_evaluate, training_records):
    held_out_records = list(simulate(8, 3))

    report = run_evaluate(training_records + held_out_records)

    assert report["cases"]["scored"] == len(History.from_charts(build_charts(held_out_records).values()).cases)
    assert report["warnings"] == []
    assert "used in training" in report["notes"][0]


def test_comparison_of_model_with_itself_is_inconclusive(run_evaluate, training_records, small_model):
    report = run_evaluate([*training_records, *simulate(8, 3)], "--compare", small_model)

    assert report["warnings"] == []
    assert "too few to judge" in report["verdict"]["keep"]
    assert report["forecasters"][f"model {report['model']}"]["clock"]["model_gain"]["value"] == 0


@pytest.fixture(scope="module")
def lightgbm_training_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("lightgbm") / "training.jsonl"
    write_records(path, (record for record in simulate(110, 4) if record.kind != "vitals"))
    return path


def test_lightgbm_is_fitted_on_train_option(run_evaluate, lightgbm_training_path):
    report = run_evaluate(simulate(8, 3), "--train", lightgbm_training_path)

    assert report["forecasters"]["lightgbm"]["clock"]["crps"]["value"] > 0


def test_lightgbm_training_excludes_scored_patients(run_evaluate, lightgbm_training_path):
    overlapping_records = list(read_records(lightgbm_training_path))[:600]

    report = run_evaluate(overlapping_records, "--train", lightgbm_training_path)

    assert "lightgbm" not in report["forecasters"]


@pytest.fixture
def boundary_events():
    return [record for record in simulate(1, 3) if record.kind == "event" and record.name.startswith("anaesthesia")]


def test_single_minimal_case_gives_unproven_report(run_evaluate, boundary_events):
    report = run_evaluate(boundary_events)

    assert (report["cases"]["scored"], report["verdict"]["grade"], report["inputs"]["kinds"]) == (1, "unproven", {})
    assert report["calibration"]["groups"]["phase"] == []
    assert report["calibration"]["overall"]["too_few"]
    assert report["verdict"]["rooms"]["headline"].startswith("Not scored, because there are no settings")


def test_records_without_finished_case_raise_error(run_evaluate, boundary_events):
    assert "no finished case" in run_evaluate(boundary_events[:1], fails=True)


def test_invalid_evaluation_setting_is_named_in_error(run_evaluate, tmp_path):
    (tmp_path / "sites.toml").write_text(SETTINGS.replace("0.5", "10"))

    assert "[evaluation]: relief_share" in run_evaluate([], "--config", tmp_path / "sites.toml", fails=True)


@pytest.mark.browser
class TestReportPage:
    @pytest.fixture(scope="class")
    @classmethod
    def browser(cls):
        with sync_playwright() as playwright:
            yield playwright.chromium.launch(executable_path=shutil.which("chromium"))

    @pytest.fixture
    def request_urls(self):
        return []

    @pytest.fixture
    def page(self, browser, evaluation_directory, request_urls):
        """The report in a viewport the size of a phone's."""
        with closing(browser.new_page(viewport={"width": 375, "height": 700})) as page:
            page.on("request", lambda request: request_urls.append(request.url))
            page.goto((evaluation_directory / "report" / "report.html").as_uri())
            yield page

    def test_page_loads_no_other_resource(self, page, request_urls):
        assert request_urls == [page.url]

    def test_page_opens_with_error_before_surgery_then_verdict(self, page, report):
        verdict = report["verdict"]

        assert page.locator("h2").all_inner_texts()[:2] == [verdict["before_surgery"], verdict["headline"]]

    def test_page_has_every_plot(self, page):
        assert page.get_by_role("img").count() == 2

    def test_markup_in_service_name_is_escaped(self, page):
        assert page.get_by_role("rowheader", name=MARKUP).count() == 1

    def test_page_fits_viewport_width(self, page):
        assert page.evaluate("document.documentElement.scrollWidth") <= 375

    def test_summary_has_no_technical_terms(self, page):
        summary = " ".join(page.locator("header, .headline, .verdicts").all_inner_texts())

        assert not [word for word in ("CRPS", "Bayesian", "points", "Warning") if word in summary]

    def test_row_headers_stay_visible_when_table_scrolls(self, page):
        row_header = page.get_by_role("rowheader", name=MARKUP)
        table = page.locator(".scroll", has=row_header)

        scroll_offset = table.evaluate("table => { table.scrollLeft = 999; return table.scrollLeft }")

        assert scroll_offset > 0
        assert row_header.bounding_box()["x"] >= 0

    def test_every_table_fits_printed_page(self, page):
        page.emulate_media(media="print")
        page.set_viewport_size({"width": 688, "height": 1000})  # A4 less its margins

        tables = page.locator("table")

        assert all(tables.evaluate_all("tables => tables.map(table => table.checkVisibility())"))
        assert max(tables.evaluate_all("tables => tables.map(table => table.getBoundingClientRect().right)")) <= 688


@pytest.fixture(scope="module")
def undated_report(tmp_path_factory):
    """The report for an export with no dates, which is sorted by procedure and has one row added since training."""
    directory = tmp_path_factory.mktemp("undated")
    minutes_by_procedure = {"Cataract": 30, "Hernia": 70, "Knee": 120, "Whipple": 400}
    rng = np.random.default_rng(0)
    rows = [
        f"{name},{20 + row},{median_minutes * rng.lognormal(0, 0.2):.0f}"
        for name, median_minutes in minutes_by_procedure.items()
        for row in range(50)
    ]
    (directory / "sorted.csv").write_text("\n".join(["Procedure,Age,Minutes", *rows]))
    (directory / "longer.csv").write_text("\n".join(["Procedure,Age,Minutes", "Knee,99,131", *rows]))
    (directory / "sites.toml").write_text(SETTINGS)
    model = api.train(directory / "sorted.csv", hold_out=0.25, preset="quick", config=directory / "sites.toml")
    return api.evaluate(directory / "longer.csv", model, config=directory / "sites.toml", lightgbm=False)


def test_undated_export_is_split_at_random(undated_report):
    procedure_groups = undated_report["calibration"]["groups"]["procedure"]

    assert (undated_report["cases"]["trained_on"], undated_report["cases"]["scored"]) == (150, 51)
    assert [group["group"] for group in procedure_groups] == ["Seen in training"]


def test_undated_export_has_no_room_scores(undated_report):
    assert undated_report["verdict"]["rooms"]["headline"] == "Not scored, because the records have no dates."


def test_undated_report_shows_no_dates(undated_report, tmp_path):
    undated_report.save(tmp_path / "report")

    assert "which have no dates" in (tmp_path / "report" / "report.html").read_text()
    assert undated_report["cases"]["first_start"] is None
