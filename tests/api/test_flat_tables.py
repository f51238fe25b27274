import pandas as pd
import pytest

import orcast

TIMEZONE = "America/Chicago"


@pytest.fixture(scope="module")
def named_export(export):
    return export.assign(Surgeon=[("Okafor", "Lindqvist")[row % 2] for row in range(len(export))])


@pytest.fixture(scope="module")
def actual_minutes(export):
    return (export["Anesthesia stop"] - export["Anesthesia start"]).dt.total_seconds() / 60


@pytest.fixture(scope="module")
def before_surgery(named_export, small_model):
    report = orcast.evaluate(named_export, small_model, timezone=TIMEZONE, lightgbm=False, surgeons=True)
    return report.tables["before_surgery"].to_pandas().set_index("group")


def test_booking_error_by_surgeon_equals_spreadsheet_average(before_surgery, named_export, actual_minutes):
    errors = (actual_minutes - named_export["Scheduled minutes"]).abs()[named_export.Surgeon == "Okafor"].dropna()

    assert before_surgery.booking_mean_absolute_error["Okafor"] == pytest.approx(errors.mean())
    assert before_surgery.booking_within_15_minutes["Okafor"] == pytest.approx((errors <= 15).mean(), abs=1e-6)


def test_model_error_before_surgery_equals_average_from_predict(before_surgery, named_export, small_model):
    estimates = (
        orcast.predict(named_export, small_model, timezone=TIMEZONE).to_pandas().dropna(subset="scheduled_minutes")
    )

    expected_error = (estimates.median_minutes - estimates.actual_minutes).abs().mean()

    assert before_surgery.model_mean_absolute_error["All"] == pytest.approx(expected_error)


@pytest.mark.parametrize("build_table", [orcast.predict, orcast.replay])
def test_outcome_is_null_only_without_stop(build_table, export, actual_minutes, small_model):
    unfinished_export = export.assign(**{"Anesthesia stop": export["Anesthesia stop"][1:]})

    table = build_table(unfinished_export[:6], small_model, timezone=TIMEZONE).to_pandas()

    outcomes = table.groupby("case_id").actual_minutes.first()[export.Case[:6]].tolist()
    assert outcomes == pytest.approx([float("nan"), *actual_minutes[1:6]], nan_ok=True)


def test_room_outcome_ends_at_last_stop(export, small_model, tmp_path):
    (tmp_path / "sites.toml").write_text(f'[sites.main]\ntimezone = "{TIMEZONE}"\nshift_ends = ["15:00"]\n')
    case = export[:1]

    rooms = orcast.replay(case, small_model, config=tmp_path / "sites.toml", output="rooms").to_pandas()

    running = rooms[rooms.state == "running"]
    ends = running.as_of + pd.to_timedelta(running.actual_remaining_minutes, "min")
    assert set(ends.dt.tz_localize(None).dt.round("s")) == set(case["Anesthesia stop"])


def test_records_round_trip_through_flat_table(records):
    sample = records[:2000]

    table = orcast.to_table(sample)

    assert not any(field.type.num_fields for field in table.schema)
    assert list(orcast.read_records(table.to_pandas())) == sample


def test_data_frame_of_imported_records_has_a_column_per_field(export):
    frame = pd.DataFrame(orcast.import_table(export, timezone=TIMEZONE))

    assert sorted(frame[frame.kind == "case"].procedure) == sorted(export.Procedure)


def test_review_tables_are_its_worksheets(working_directory):
    review = orcast.review("last-year.xlsx", config="sites.toml")

    assert review.tables["Sites"]["Cases"].to_pylist() == [review["sites"]["main"]["overall"]["cases"]]
