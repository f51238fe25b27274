"""A model applies its training table's import configuration, and warns about missing fields."""

import csv
import json
import shutil
from datetime import datetime

import openpyxl
import pyarrow.parquet as pq
import pytest

import orcast as api
from orcast.charts.chart import build_charts
from orcast.charts.history import get_booking_at_start
from orcast.connectors.pseudonyms import KEY_VARIABLE, pseudonymize_staff
from orcast.schemas.record_files import read_records, write_records
from orcast.sources.records import RecordSource

HEADINGS = "Case,Date,Room,Procedure,Surgeon,Lagerung,Scheduled start"
SURGEONS = ("Ida Blarg", "jsmith2")
TOMORROW = f"{HEADINGS}\na,03/04/2027,OR 1,Hip,Ida Blarg,prone,07:30\nb,03/04/2027,OR 1,Hip,jsmith2,supine,10:00\n"


@pytest.fixture(scope="module")
def training_directory(orcast, tmp_path_factory):
    """A year's export, its mapping, and a model that was trained on its records."""
    directory = tmp_path_factory.mktemp("agreement")
    rows = [f"{HEADINGS},Wheels in,Wheels out"]
    for case in range(56):
        position, out = ("prone", "11") if case % 4 < 2 else ("supine", "09")
        day = f"{1 + case % 28}/{1 + case // 28}/2027"
        rows.append(f"{case},{day},OR 1,Hip,{SURGEONS[case % 2]},{position},08:00,08:00,{out}:{case:02}")
    (directory / "year.csv").write_text("\n".join(rows))
    (directory / "mapping.toml").write_text('[columns]\nLagerung = "attributes.position"')
    import_options = ("--timezone", "Europe/Berlin", "--mapping", directory / "mapping.toml")
    orcast("import", "table", directory / "year.csv", *import_options, "--out", directory / "records.jsonl")
    orcast("train", directory / "records.jsonl", "--preset", "quick", "--out", directory / "model")
    return directory


@pytest.fixture
def predict(orcast, training_directory, tmp_path):
    def run_predict(text, out, *options):
        (tmp_path / "list.csv").write_text(text)
        return orcast(
            "predict", tmp_path / "list.csv", "--model", training_directory / "model", "--out", tmp_path / out, *options
        )

    return run_predict


def test_predict_applies_stored_import_config(predict, training_directory, tmp_path):
    assert "Warning" not in predict(TOMORROW, "stored.jsonl").output
    explicit = ("--mapping", training_directory / "mapping.toml", "--timezone", "Europe/Berlin", "--dates", "day-first")
    predict(TOMORROW, "explicit.jsonl", *explicit)
    assert (tmp_path / "stored.jsonl").read_text() == (tmp_path / "explicit.jsonl").read_text()
    prone, supine = map(json.loads, (tmp_path / "explicit.jsonl").read_text().splitlines())
    assert prone["median_minutes"] > supine["median_minutes"] + 30


def test_imported_records_carry_import_config(training_directory, tmp_path):
    records = api.import_table(
        training_directory / "year.csv", timezone="Europe/Berlin", mapping=training_directory / "mapping.toml", say=len
    )
    api.write_records(tmp_path / "saved.jsonl", records)
    stored = api.load_model(training_directory / "model").data_profile.import_config
    assert stored.columns == {"lagerung": "attributes.position"}
    for value in (records, tmp_path / "saved.jsonl"):
        source = RecordSource(value, {}, len, {})
        source.read_charts()
        assert source.get_import_config() == stored

    write_records(tmp_path / "saved.jsonl", records[3:])
    source = RecordSource(tmp_path / "saved.jsonl", {}, len, {})
    source.read_charts()
    assert not source.get_import_config().columns, "the import configuration was applied to changed records"


def test_predict_warns_about_inputs_that_differ_from_training(predict):
    output = predict("Case,Room,Procedure,Surgeon\na,OR 1,Hip,S1\nb,OR 1,Hip,S2\n", "out.jsonl").output
    assert "cases: attributes.position, scheduled_start." in output
    assert "does not know 2 of the 2 surgeons" in output


def test_changed_pseudonym_key_is_reported(predict, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "another secret")
    assert "same pseudonym key" in predict(TOMORROW, "out.jsonl").output


def test_unkeyed_staff_pseudonyms_are_recognized(training_directory, tmp_path):
    class OldModel:
        staff = (pseudonymize_staff("Ida Blarg", key=""), "jsmith2")

        def build_import_config(self):
            return api.load_model(training_directory / "model").data_profile.import_config

        def is_known_staff(self, role, name):
            return name in self.staff

    (tmp_path / "list.csv").write_text(TOMORROW)
    bookings = RecordSource(tmp_path / "list.csv", {}, len, {}, expectations=OldModel()).iter_records()
    assert tuple(booking.surgeon for booking in bookings) == OldModel.staff


def test_table_formats_match_json_lines(predict, tmp_path):
    (tmp_path / "sites.toml").write_text('[sites.main]\ntimezone = "Asia/Tokyo"\nshift_ends = ["15:00"]')
    for name in ("e.jsonl", "e.csv", "e.xlsx", "e.parquet"):
        predict(TOMORROW, name, "--config", tmp_path / "sites.toml")
    line = json.loads((tmp_path / "e.jsonl").read_text().splitlines()[0])
    headings, cells, _ = openpyxl.load_workbook(tmp_path / "e.xlsx").active.values
    rows = [
        next(csv.DictReader((tmp_path / "e.csv").read_text().splitlines())),
        dict(zip(headings, cells, strict=True)),
        pq.read_table(tmp_path / "e.parquet").to_pylist()[0],
    ]
    assert "procedure" not in line
    for row in rows:
        assert (row["room"], row["procedure"], str(row["unfamiliar"])) == ("OR 1", "Hip", str(line["unfamiliar"]))
        assert str(row["scheduled_start"]).startswith("2027-04-03 07:30:00")
        assert float(row["q50"]) == line["median_minutes"]
    assert rows[0]["scheduled_start"].endswith("+09:00")


def test_replay_rejects_unknown_output_format(orcast, training_directory, tmp_path):
    inputs = (training_directory / "year.csv", "--model", training_directory / "model")

    assert ".xlsx" in orcast("replay", *inputs, "--out", tmp_path / "f.pdf", fails=True).output


def test_replay_writes_workbook(orcast, training_directory, tmp_path):
    inputs = (
        training_directory / "year.csv",
        "--model",
        training_directory / "model",
        "--last-day",
        "2027-01-01",
        "--every",
        60,
    )
    orcast("replay", *inputs, "--out", tmp_path / "f.xlsx")
    headings, *cells = openpyxl.load_workbook(tmp_path / "f.xlsx").active.values
    row = dict(zip(headings, cells[-1], strict=True))
    assert (row["room"], row["procedure"]) == ("OR 1", "Hip")
    assert row["started_at"] == datetime.fromisoformat("2027-01-01 08:00")


def test_error_names_an_option_that_predict_accepts(predict):
    text = "Case,Procedure,Scheduled start\na,Hip,2027-10-31 02:30\n"
    with pytest.raises(AssertionError, match="--repeated-hour"):
        predict(text, "out.jsonl")
    predict(text, "out.jsonl", "--repeated-hour", "first")


def test_skipping_measurements_does_not_change_estimates(small_model, tmp_path):
    path = tmp_path / "records.jsonl"
    shutil.copy(small_model.with_name("records.jsonl"), path)
    timestamp = {"occurred_at": "2027-03-02T08:00Z", "documented_at": "2027-03-02T08:00Z"}
    frame = {"values": {"heart_rate": 60}, **timestamp}
    with path.open("a") as file:
        for record in (
            {"kind": "case", "procedure": "LAP CHOLE", "documented_at": "2027-03-01T08:00Z"},
            {"kind": "event", "id": "e", "retracted": True, "documented_at": "2027-03-02T08:05Z"},
            {"kind": "event", "id": "e", "name": "Anesthesia Start", **timestamp},
            {"kind": "case", "procedure": "WHIPPLE", "documented_at": "2027-03-02T09:00Z"},
        ):
            file.write(json.dumps({**record, "case_id": "not begun after all"}) + "\n")
        file.write(json.dumps({**frame, "case_id": "only vitals", "kind": "vitals"}) + "\n")
    estimates = api.predict(path, small_model, say=len)
    span = api.load_model(small_model).span
    from_whole_charts = [get_booking_at_start(chart, span) for chart in build_charts(read_records(path)).values()]
    expected = api.predict(from_whole_charts, small_model, say=len)
    assert estimates.drop_columns("actual_minutes") == expected.drop_columns("actual_minutes")
    assert estimates["case_id"][-1].as_py() == "only vitals"
