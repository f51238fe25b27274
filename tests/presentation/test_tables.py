"""Tables and workbooks, written in the format that the file name selects."""

import csv
import json
from datetime import UTC, datetime

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orcast.common.errors import OrcastError
from orcast.presentation import workbooks
from orcast.presentation.tables import write_table

UNSAFE_TEXTS = ["=1+1", "https://example.org", "<r><t>x</t></r>"]
START = datetime(2027, 3, 2, 13, 30, tzinfo=UTC)
TABLE = pa.table(
    {
        "=name": UNSAFE_TEXTS,
        "start": pa.array([START, None, START], pa.timestamp("us", "America/Chicago")),
        "minutes": [1.5, float("nan"), None],
        "late": [True, False, None],
    }
)


@pytest.fixture(scope="module")
def workbook(tmp_path_factory):
    path = tmp_path_factory.mktemp("workbook") / "book.xlsx"
    workbooks.write_workbook(path, {"OR 1/2": TABLE, "or 1?2": TABLE.slice(0, 0)})
    return openpyxl.load_workbook(path)


def test_sheet_names_are_sanitized(workbook):
    assert workbook.sheetnames == ["OR 1 2", "or 1 2 (2)"]


def test_cells_are_typed_with_local_times(workbook):
    values = [cell.value for cell in workbook.worksheets[0][2]]

    assert values == ["=1+1", datetime.fromisoformat("2027-03-02 07:30"), 1.5, True]


def test_text_cells_are_literal(workbook):
    cells = workbook.worksheets[0]["A"]

    assert [cell.value.strip() for cell in cells] == ["=name", *UNSAFE_TEXTS]
    assert {(cell.data_type, cell.hyperlink) for cell in cells} == {("s", None)}


def test_header_row_is_frozen(workbook):
    assert workbook.worksheets[0].freeze_panes == "A2"


def test_column_width_fits_datetime(workbook):
    assert workbook.worksheets[0].column_dimensions["B"].width > len("2027-03-02 07:30")


@pytest.mark.parametrize(("file_name", "separator"), [("t.CSV", ","), ("t.tsv", "\t")])
def test_delimited_output_escapes_formulas(tmp_path, file_name, separator):
    write_table(tmp_path / file_name, TABLE, "Cases")

    headings, first_row, *_ = csv.reader((tmp_path / file_name).read_text().splitlines(), delimiter=separator)
    assert (headings[0], first_row) == ("'=name", ["'=1+1", "2027-03-02 07:30:00-06:00", "1.5", "True"])


def test_parquet_output_preserves_timestamps(tmp_path):
    write_table(tmp_path / "t.parquet", TABLE, "Cases")

    assert pq.read_table(tmp_path / "t.parquet")["start"] == TABLE["start"]


@pytest.mark.parametrize("file_name", ["t.jsonl", "t"])
def test_jsonl_suffix_or_no_suffix_selects_json_lines(tmp_path, file_name):
    write_table(tmp_path / file_name, TABLE, "Cases")

    assert json.loads((tmp_path / file_name).read_text().splitlines()[0])["start"] == "2027-03-02T07:30:00-06:00"


@pytest.mark.parametrize(("file_name", "message"), [("t.xls", "does not write .xls"), ("t.xlsx", "holds at most 2")])
def test_failed_write_leaves_no_file(tmp_path, monkeypatch, file_name, message):
    monkeypatch.setattr(workbooks, "MAX_ROWS", 2)

    with pytest.raises(OrcastError, match=message):
        write_table(tmp_path / file_name, TABLE, "Cases")

    assert not list(tmp_path.iterdir())
