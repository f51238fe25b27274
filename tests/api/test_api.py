"""The Python API accepts every input type, and returns the commands' results as flat tables."""

import json
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pandas as pd
import pyarrow as pa
import pytest

import orcast as api
from orcast.schemas.records import serialize_record

QUANTILES = [f"q{level:02}" for level in range(5, 100, 5)]
CHICAGO = "America/Chicago"


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_every_input_type_yields_same_records(working_directory, records):
    Path("parts/later").mkdir(parents=True)
    api.write_records("parts/a.jsonl", records[:100])
    api.write_records("parts/later/b.jsonl", records[100:])
    fields = [json.loads(serialize_record(record)) for record in records]
    for source in ("records.jsonl", Path("parts"), ["parts/a.jsonl", "parts/later"], iter(records), fields):
        assert list(api.read_records(source)) == records
    events = pd.DataFrame(record_fields for record_fields in fields if record_fields["kind"] == "event")
    assert list(api.read_records(events)) == [record for record in records if record.kind == "event"]


def test_dataframe_import_equals_file_import(working_directory, export):
    from_file = api.import_table("last-year.xlsx", timezone=CHICAGO)
    assert len(from_file) == 3 * len(export)
    assert api.import_table(export, timezone=CHICAGO) == from_file
    assert api.import_table(export.set_index("Case"), config="sites.toml") == from_file
    assert api.import_table(pa.table(export), timezone=ZoneInfo(CHICAGO)) == from_file
    assert not list(working_directory.glob("*.mapping.toml"))


def test_mixed_type_column_is_read_as_text(export):
    mixed = export.head(2).assign(Room=[1, "Hybrid"])
    bookings = [record for record in api.import_table(mixed, timezone=CHICAGO) if record.kind == "case"]
    assert [booking.room for booking in bookings] == ["1", "Hybrid"]


def test_predict_matches_command_output(orcast, working_directory, model):
    orcast("predict", "records.jsonl", "--model", "model", "--out", "estimates.jsonl")
    estimates = api.predict("records.jsonl", model)
    assert estimates.equals(api.predict("records.jsonl", "model"))
    assert not any(pa.types.is_nested(field.type) for field in estimates.schema)
    assert [[row["case_id"], *map(row.get, QUANTILES)] for row in estimates.to_pylist()] == [
        [line["case_id"], *line["duration_quantiles"]] for line in read_json_lines("estimates.jsonl")
    ]


@pytest.mark.parametrize("output", ["forecasts", "rooms", "alerts"])
def test_replay_table_matches_command_output(output, orcast, working_directory, model):
    files = ("--out", "forecasts.jsonl", "--rooms", "rooms.jsonl", "--alerts", "alerts.jsonl")
    orcast("replay", "records.jsonl", "--model", "model", "--config", "sites.toml", "--every", 60, *files)
    table = api.replay("records.jsonl", model, every=60, config="sites.toml", output=output)
    assert table.num_rows
    assert table.schema.field("as_of").type.tz == CHICAGO
    for row, line in zip(table.to_pylist(), read_json_lines(f"{output}.jsonl"), strict=True):
        assert (row["room"], row["as_of"]) == (line["room"], datetime.fromisoformat(line["as_of"]))
        assert [row.get(name) for name in QUANTILES] == (line.get("remaining_quantiles") or [None] * 19)
        if output == "forecasts":
            assert row["overrun_probability"] == line["overruns"][0]["probability"]


def test_empty_replay_returns_typed_table_with_warning(working_directory, model, capsys):
    table = api.replay("tomorrow.csv", model, timezone=CHICAGO)
    assert table.num_rows == 0
    assert {"case_id", "as_of", *QUANTILES} <= set(table.column_names)
    assert "No case was running" in capsys.readouterr().err


def test_sites_in_different_zones_get_columns_of_local_time(working_directory, model):
    Path("two.toml").write_text(Path("sites.toml").read_text() + '[sites.east]\ntimezone = "Europe/Berlin"\n')
    [row, *_] = api.replay("records.jsonl", model, every=120, config="two.toml").to_pylist()
    assert row["as_of_local"].replace(tzinfo=ZoneInfo(CHICAGO)) == row["as_of"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: api.predict("absent.jsonl", "model"), "absent.jsonl does not exist"),
        (lambda: api.predict("model", "model"), "model has no records file"),
        (lambda: api.predict([{"kind": "case"}], "model"), "record 1: .*case_id"),
        (lambda: api.predict([3], "model"), "item 1 is a int"),
        (lambda: api.predict("tomorrow.csv", "model"), "time zone"),
        (lambda: api.predict("records.jsonl", "model", quantile=60), "quantile must be from"),
        (lambda: api.load_model("."), "is not a model"),
        (lambda: api.train("last-year.xlsx"), "time zone"),
        (lambda: api.train("records.jsonl", hold_out=20), "hold_out must be from"),
        (lambda: api.train("records.jsonl", preset="fast"), "one of default, quick"),
        (lambda: api.import_table("last-year.xlsx", timezone="Chicago"), "not a time zone"),
        (lambda: api.import_table("last-year.xlsx", timezone=CHICAGO, dates="US"), "one of day-first"),
        (lambda: api.replay("records.jsonl", "model", every=0.5), "whole number"),
        (lambda: api.replay("records.jsonl", "model", until="2027-03-02"), "with an offset"),
        (lambda: api.replay("records.jsonl", "model", output="alerts"), "the argument `config`"),
    ],
)
def test_invalid_argument_error_names_cause(call, cause, working_directory):
    with pytest.raises(api.OrcastError, match=cause):
        call()


def test_unknown_keyword_raises_type_error(working_directory):
    with pytest.raises(TypeError, match="holdout"):
        api.train("records.jsonl", holdout=0.2)
