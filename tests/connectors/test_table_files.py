"""File formats and size limits of the table importer."""

import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.connectors.typed_lists import save_workbook

HEADINGS = ["Case", "Date", "Procedure", "Booked duration", "Wheels in", "Wheels out"]
REFERENCE_CSV = f"""{",".join(HEADINGS)}
1,2023-02-17,Ménière shunt,92.5,07:05,2023-02-17 09:00
2,2023-02-18,,60,22:10,2023-02-19 00:00
"""
TYPED_ROWS = [
    [
        1,
        date(2023, 2, 17),
        "Ménière shunt",
        timedelta(minutes=92.5),
        time(7, 5),
        datetime.fromisoformat("2023-02-17 09"),
    ],
    [2, date(2023, 2, 18), None, timedelta(hours=1), time(22, 10), datetime.fromisoformat("2023-02-19")],
]
TEXT_VARIANTS = {
    "semicolons and decimal commas": REFERENCE_CSV.replace(",", ";").replace(".", ","),
    "tabs in UTF-16": REFERENCE_CSV.replace(",", "\t").encode("utf-16"),
    "byte order mark and CRLF": REFERENCE_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows": REFERENCE_CSV.encode("cp1252"),
    "titles": "Theatre report; all sites\nDate,2023-03-01\n\n" + REFERENCE_CSV,
    "empty rows and repeated headings": REFERENCE_CSV.replace("\n2,", f"\n\n,,,,,\n{','.join(HEADINGS)}\n2,"),
    "NULL": REFERENCE_CSV.replace(",,", ",NULL,"),
    "two-digit years": REFERENCE_CSV.replace("2023-02-17", "2/17/23").replace("2023-02-18", "2/18/23"),
    "month names": REFERENCE_CSV.replace("2023-02-17", "17-Feb-23").replace(
        "2023-02-18", '"Saturday, February 18, 2023"'
    ),
    "serial numbers": REFERENCE_CSV.replace("2023-02-17 09:00", "44974.375").replace("2023-02-19 00:00", "44976"),
    "SAS": REFERENCE_CSV.replace("2023-02-17 09:00", "17FEB2023:09:00:00"),
    "a time on a placeholder date": REFERENCE_CSV.replace("07:05", "1899-12-30 07:05:00"),
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_text_variant_gives_same_records_as_reference(import_table, variant):
    assert import_table(TEXT_VARIANTS[variant]).text == import_table(REFERENCE_CSV).text


def test_workbook_gives_same_records_as_csv(import_table, tmp_path):
    sheets = {"Codes": [["Code", "Description"], [1, "Hip"]], "Log": [["Report"], [], HEADINGS, *TYPED_ROWS]}

    result = import_table(save_workbook(tmp_path / "log.xlsx", **sheets))

    assert result.text == import_table(REFERENCE_CSV).text
    assert "sheet Codes: left out" in result.output


def test_parquet_gives_same_records_as_csv(import_table, tmp_path):
    pq.write_table(pa.table(dict(zip(HEADINGS, zip(*TYPED_ROWS, strict=True), strict=True))), tmp_path / "log.parquet")

    assert import_table(tmp_path / "log.parquet").text == import_table(REFERENCE_CSV).text


def test_workbook_with_huge_extent_is_rejected(import_table, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["XFD1048576"] = "Case", 1
    workbook.save(tmp_path / "far.xlsx")

    result = import_table(tmp_path / "far.xlsx", fails=True)

    assert "column 16,384" in result.output


def test_workbook_with_excessive_compression_is_rejected(import_table, tmp_path):
    with zipfile.ZipFile(save_workbook(tmp_path / "big.xlsx"), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/filler.xml", bytes(60_000_000))

    result = import_table(tmp_path / "big.xlsx", fails=True)

    assert "decompresses to 60," in result.output


def test_workbook_with_excessive_shared_string_expansion_is_rejected(import_table, tmp_path):
    with zipfile.ZipFile(save_workbook(tmp_path / "references.xlsx", Log=[["Case"]]), "a") as archive:
        archive.writestr("xl/worksheets/more.xml", '<c t="s"><v>0</v></c>' * 3_000)
    with (
        zipfile.ZipFile(tmp_path / "references.xlsx") as source,
        zipfile.ZipFile(tmp_path / "long.xlsx", "w") as target,
    ):
        for name in {*source.namelist(), "xl/sharedStrings.xml"}:
            target.writestr(
                name, f"<sst><si><t>{'x' * 10**6}</t></si></sst>" if "shared" in name else source.read(name)
            )

    result = import_table(tmp_path / "long.xlsx", fails=True)

    assert "bytes of text" in result.output


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (",".join(HEADINGS), "no rows of data"),
        (REFERENCE_CSV.replace("Ménière", '"Ménière'), "row 2: a quotation mark"),
        (b"PK\x03\x04 and no more", "not a readable workbook"),
        (b"PAR1 and no more", "not a readable Parquet file"),
    ],
)
def test_malformed_file_fails_with_reason(import_table, content, message):
    result = import_table(content, fails=True)

    assert message in result.output
