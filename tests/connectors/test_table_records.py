"""`validate_tables`, as Python callers use it with files and Arrow tables."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orcast.common.errors import OptionError, OrcastError
from orcast.connectors.table.importer import validate_tables
from orcast.connectors.table.options import ImportOptions

OPTIONS = ImportOptions(ZoneInfo("America/Chicago"))
# The second 01:30 of the night on which daylight saving time ends. Only its offset distinguishes it from the first.
START = datetime(2022, 11, 6, 7, 30, tzinfo=UTC)


@pytest.mark.parametrize("zone", ["UTC", "America/Chicago"])
@pytest.mark.parametrize("text", [pa.string(), pa.string_view()])
def test_arrow_column_types_are_converted(zone, text):
    source = pa.table(
        {
            "Case": [123456789012.0, 2.0],
            "Room": pa.DictionaryArray.from_arrays([0, None], pa.array(["OR 1"], text)),
            "Age": [None, 41],
            "Surgeon": pa.nulls(2),
            "Last case": [False, None],
            "Wheels in": pa.array([START, START], pa.timestamp("ns", zone)),
            "Duration": [timedelta(minutes=90), None],
        }
    )

    first, room_in, room_out, second, _ = validate_tables([source], OPTIONS, len).iter_records()

    assert (first.case_id, first.room, first.last_case, first.attributes) == ("123456789012", "OR 1", False, {})
    assert (second.room, second.last_case, second.attributes) == (None, None, {"age": 41})
    assert (room_in.occurred_at, room_out.occurred_at) == (START, START + timedelta(minutes=90))


def test_arrow_table_gives_same_records_as_command(import_table, tmp_path):
    source = pa.table({"Procedure": pa.array(["Hip", "Knee"]).dictionary_encode(), "Duration": [90.5, 60]})
    pq.write_table(source, tmp_path / "log.parquet")

    records = list(validate_tables([source], OPTIONS, len).iter_records())

    assert records == import_table(tmp_path / "log.parquet").records


def test_without_output_path_all_unusable_rows_go_to_callback(tmp_path):
    path = tmp_path / "list.csv"
    path.write_text("case,procedure\nok,Hip\n" + ",Knee\n" * 30)
    messages = []

    validate_tables([path], OPTIONS, messages.append)

    assert sum("'case' is empty" in line for line in messages) == 30
    assert not any(" --" in line for line in messages)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("for_training", [True, False])
def test_missing_training_target_is_reported_only_for_training(for_training):
    messages = []

    validate_tables([pa.table({"procedure": ["Hip"]})], OPTIONS, messages.append, for_training=for_training)

    assert any("can't train" in line for line in messages) == for_training


def test_invalid_date_order_is_rejected():
    with pytest.raises(OrcastError, match="day-first, month-first, year-first"):
        ImportOptions(ZoneInfo("UTC"), dates="dayfirst")


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"wheels in": ["01/03/22 07:00"]}, 'dates="day-first" or "month-first"'),
        ({"wheels in": ["2022-11-06 01:30"]}, 'repeated_hour="first", "second" or "skip"'),
        ({"booked minutes": ["1,200"]}, 'decimal="point" or "comma"'),
        ({"apples": ["some"]}, "the argument `mapping`"),
    ],
)
def test_option_error_names_python_keyword(columns, expected):
    with pytest.raises(OptionError, match=expected) as error_info:
        validate_tables([pa.table(columns)], OPTIONS, len)

    assert "--" not in str(error_info.value)


def test_wrong_encoding_error_names_option_for_each_interface(tmp_path):
    path = tmp_path / "list.csv"
    path.write_bytes("case,procedure\nx,Hüft-TEP\n".encode("cp1252"))

    with pytest.raises(OptionError, match="the argument `encoding`") as error_info:
        validate_tables([path], OPTIONS, len, encoding="utf-8")

    assert "--encoding" in error_info.value.format_for_command_line()
