import csv
import json

import pytest

from orcast.common.time import to_utc_datetime
from orcast.schemas.record_files import write_records
from orcast.schemas.records import EventRecord
from tests.models.preop.synthetic_clinic import make_booking


@pytest.fixture
def predict(orcast, small_model, tmp_path):
    def run_predict(source, *options, out="out.jsonl", fails=False):
        if not isinstance(source, str):
            write_records(path := tmp_path / "in.jsonl", source)
        else:
            (path := tmp_path / "in.csv").write_text(source)
        result = orcast("predict", path, "--model", small_model, "--out", tmp_path / out, *options, fails=fails)
        if fails:
            assert not (tmp_path / out).exists()
            return result.output
        lines = (tmp_path / out).read_text().splitlines()
        return list(csv.DictReader(lines) if out.endswith(".csv") else map(json.loads, lines))

    return run_predict


def make_start_event(case_id):
    start_time = to_utc_datetime(1.8e9)
    return EventRecord(case_id=case_id, name="anaesthesia_start", occurred_at=start_time, documented_at=start_time)


@pytest.fixture
def predictions(predict):
    """Predictions for a case rebooked after its start, a case with the same first booking, and an unbooked case."""
    fields = {"procedure": "LAP CHOLE", "scheduled_minutes": 90, "note": "Mrs Secret", "attributes": {"sex": "Hidden"}}
    records = [
        make_booking(case_id="b", **fields),
        make_start_event("b"),
        make_booking(case_id="b", procedure="WHIPPLE", scheduled_minutes=500, documented_at=to_utc_datetime(1.9e9)),
        make_booking(case_id="a", **fields),
        make_start_event("z"),
    ]
    return predict(records)


def test_output_has_one_line_per_case_in_input_order(predictions):
    assert [prediction["case_id"] for prediction in predictions] == ["b", "a", "z"]


def test_booking_documented_after_start_is_ignored(predictions):
    rebooked, unchanged, unbooked = (prediction["duration_quantiles"] for prediction in predictions)

    assert rebooked == unchanged != unbooked


def test_unbooked_case_gets_all_quantiles(predictions):
    assert len(predictions[2]["duration_quantiles"]) == 19


def test_phase_classes_are_exhaustive(predictions):
    emergence_classes = predictions[0]["emergence"]["classes"]

    assert sum(item["probability"] for item in emergence_classes) == pytest.approx(1, abs=1e-3)
    assert predictions[0]["surgery"]["classes"][-1]["up_to"] is None


def test_output_omits_note_and_attribute_values(predictions):
    assert not [word for word in ("secret", "hidden") if word in json.dumps(predictions).lower()]


def test_suggested_minutes_is_requested_quantile_rounded_up(predict):
    [prediction] = predict([make_booking(procedure="LAP CHOLE")], "--quantile", 0.8)

    assert prediction["suggested_minutes"] % 5 == 0
    assert -0.01 <= prediction["suggested_minutes"] - prediction["duration_quantiles"][15] < 5


def test_csv_input_gives_same_prediction_as_records(predict):
    [actual] = predict("Case ID;Procedure;Surgeon;Scheduled minutes\nc;LAP CHOLE;s1;90\n")

    assert [actual] == predict([make_booking(procedure="LAP CHOLE", surgeon="s1", scheduled_minutes=90)])


def test_naive_times_require_timezone_option(predict):
    table = "Case ID,Procedure,Scheduled start\nc,LAP CHOLE,2027-03-22 08:00\n"

    assert "--timezone" in predict(table, fails=True)
    assert len(predict(table, "--timezone", "America/Chicago")) == 1


def test_csv_output_escapes_formulas(predict):
    rows = predict([make_booking(case_id="=1+1"), make_booking(case_id="b")], out="out.csv")

    assert [row["case_id"] for row in rows] == ["'=1+1", "b"]


def test_csv_output_matches_json_output(predict):
    bookings = [make_booking(case_id="a", procedure="LAP CHOLE"), make_booking(case_id="b")]

    rows = predict(bookings, out="out.csv")

    expected = predict(bookings)
    assert [float(row["q90"]) for row in rows] == [prediction["duration_quantiles"][17] for prediction in expected]
    assert [row["code_1"] for row in rows] == [expected[0]["codes"][0]["code"], ""]


def test_empty_input_is_rejected(predict):
    assert "no cases" in predict([], fails=True)
