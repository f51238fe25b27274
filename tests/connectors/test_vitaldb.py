"""Import of VitalDB from a directory, and download from a fake API on loopback."""

import csv
import gzip
import io
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.connectors.vitaldb import download
from orcast.connectors.vitaldb.cases import generate_start_time
from orcast.schemas.record_files import read_records

# A synthetic row in the layout of the clinical table.
ROW = {"caseid": 7, "subjectid": 70, "anestart": -600, "opstart": 900, "opend": 4500, "aneend": 5400}
ROW |= {"opname": "Repair, left", "department": "Urology", "emop": 1, "age": ">89", "sex": "F", "preop_hb": ""}
POSTOPERATIVE_COLUMNS = ("caseend", "dis", "icu_days", "death_inhosp", "intraop_ebl", "airway", "cormack", "aline1")


def encode_csv(*rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode("utf-8-sig")


@pytest.fixture
def import_rows(orcast, tmp_path):
    def run_command(*rows, fails=False):
        (tmp_path / "cases.csv").write_bytes(encode_csv(*rows))
        result = orcast("import", "vitaldb", tmp_path, "--out", tmp_path / "out.jsonl", fails=fails)
        return result.output if fails else list(read_records(tmp_path / "out.jsonl"))

    return run_command


def test_row_gives_booking(import_rows):
    booking, *_ = import_rows(ROW)

    assert (booking.case_id, booking.patient_key, booking.urgency) == ("7", "70", "emergency")
    assert (booking.procedure, booking.attributes) == ("Repair, left", {"age": 90, "sex": "F"})


def test_row_gives_four_milestones_after_booking(import_rows):
    booking, *events = import_rows(ROW)

    assert booking.documented_at < events[0].occurred_at == generate_start_time(7)
    assert [(event.name, (event.documented_at - generate_start_time(7)).total_seconds()) for event in events] == [
        ("anaesthesia_start", 0),
        ("procedure_start", 1500),
        ("procedure_finish", 5100),
        ("anaesthesia_stop", 6000),
    ]


def test_postoperative_columns_are_ignored(import_rows):
    assert import_rows(ROW | dict.fromkeys(POSTOPERATIVE_COLUMNS, 3)) == import_rows(ROW)


def test_case_duration_does_not_leak_into_early_records(import_rows):
    assert import_rows(ROW | {"opend": 20_000, "aneend": 21_000})[:3] == import_rows(ROW)[:3]


def test_synthetic_start_time_distribution():
    starts = [generate_start_time(number) for number in range(1, 2001)]

    assert 0.85 < np.mean([8 <= start.hour < 16 for start in starts]) < 0.97
    assert np.mean([start.timestamp() % 300 == 0 for start in starts]) < 0.01
    assert len({start.date() for start in starts}) == 51


def test_corrupt_stop_is_excluded_from_training_without_extending_time_range(import_rows):
    records = import_rows(ROW | {"aneend": -3_000_000_000})

    assert {record.documented_at.year for record in records} == {2024}
    assert History.from_charts(build_charts(records).values()).exclusion_counts.total() == 1


def test_only_readings_in_valid_range_are_imported(import_rows, tmp_path):
    tracks = {"caseid": [7, 7, 7, 8], "seconds": [60, 30, 90, 30], "BIS/BIS": [0, 44.5, None, 50]}
    tracks |= {"Solar8000/ART_MBP": [340, 80, -20, 80], "Orchestra/PPF20_RATE": [0, 20, None, 20]}
    pq.write_table(pa.table(tracks), tmp_path / "tracks.parquet")

    frames = [record for record in import_rows(ROW) if record.kind == "vitals"]

    assert [((frame.occurred_at - generate_start_time(7)).total_seconds(), frame.values) for frame in frames] == [
        (630, {"bis": 44.5, "mean_arterial_pressure": 80, "propofol_rate": 20}),
        (660, {"propofol_rate": 0}),
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([ROW, ROW | {"caseid": 8, "opend": "4.500,5"}], "row 3: opend must be a plain number"),
        ([ROW, ROW | {"aneend": 6000}], "caseid 7 occurs twice"),
        ([ROW | {"aneend": 1e300}], "row 2"),
        ([{"caseid": 7}], "no column 'subjectid'"),
    ],
)
def test_invalid_table_fails_with_location(import_rows, tmp_path, rows, message):
    output = import_rows(*rows, fails=True)

    assert message in output
    assert not (tmp_path / "out.jsonl").exists()


FIRST_RECORDING = "/1.0.1/7.vital"
SECOND_RECORDING = "/1.0.1/90.vital"
RECORDING_START = 4_102_444_800.0


def encode_recording(tracks, is_packed=True):
    """Encode an uncompressed .vital file. `tracks` maps each name to (seconds from the start, value) pairs."""

    def encode_string(value):
        return struct.pack("<I", len(value)) + value.encode()

    def encode_packet(kind, body):
        return struct.pack("<BI", kind, len(body)) + body

    definitions = b""
    records = b""
    for number, (name, readings) in enumerate(tracks.items(), 1):
        device, track = name.split("/")
        block = b"".join(
            encode_packet(1, struct.pack("<HdHf", 10, RECORDING_START + time, number, value))
            for time, value in readings
        )
        definitions += encode_packet(
            9, struct.pack("<I", number) + encode_string("kind") + encode_string(device) + encode_string("COM1")
        )
        track_fields = encode_string(track) + encode_string("unit") + struct.pack("<33xII", number, len(block))
        definitions += encode_packet(0, struct.pack("<HBB", number, 2, 1) + track_fields)
        records += block
    waveform = encode_packet(1, struct.pack("<HdH", 10, RECORDING_START, 99) + bytes(300_000))
    return (
        b"VITA"
        + struct.pack("<IH10xddB", 3, 27, RECORDING_START, RECORDING_START + 300, is_packed)
        + definitions
        + records
        + waveform
    )


@pytest.fixture
def api(orcast, tmp_path, monkeypatch):
    """A fake VitalDB API on loopback, with a function that runs the import command against it."""
    files = {
        "/cases": encode_csv(ROW, ROW | {"caseid": 90}),
        FIRST_RECORDING: encode_recording(
            {"Primus/EXP_SEVO": [(5, 0.5), (59, 1.5), (61, 2.5), (70, np.nan), (200, 0)], "Other/HR": [(9, 70)]}
        ),
        SECOND_RECORDING: encode_recording({"BIS/BIS": [(10, 41)]}, is_packed=False),
    }
    requested_paths = []
    truncated_paths = set()
    statuses = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            body = gzip.compress(files[self.path])
            self.send_response(statuses.get(self.path, 200))
            self.send_header("Location", FIRST_RECORDING)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:20] if self.path in truncated_paths else body)

        def log_message(self, *_):
            pass

    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0,))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        arguments = ["--api", f"http://127.0.0.1:{server.server_port}", "--cache", tmp_path / "cache"]

        def run_import(fails=False):
            return orcast("import", "vitaldb", *arguments, "--out", tmp_path / "out.jsonl", fails=fails).output

        yield SimpleNamespace(
            run_import=run_import,
            requested_paths=requested_paths,
            truncated_paths=truncated_paths,
            files=files,
            statuses=statuses,
        )
        server.shutdown()


def read_frames(path):
    return [record for record in read_records(path) if record.kind == "vitals"]


def test_download_mentions_data_use_agreement(api):
    assert "data use agreement" in api.run_import()


def test_download_requests_each_file_once(api):
    api.run_import()

    assert sorted(api.requested_paths) == [FIRST_RECORDING, SECOND_RECORDING, "/cases"]


def test_downloaded_tracks_are_resampled_without_lookahead(api, tmp_path):
    api.run_import()

    readings = [
        ((frame.occurred_at - generate_start_time(7)).total_seconds() - 600, frame.values["expired_sevoflurane"])
        for frame in read_frames(tmp_path / "out.jsonl")
        if frame.case_id == "7"
    ]
    assert readings == [(60, 1.5), (120, 2.5), (240, 0)]


def test_truncated_response_fails_after_retry(api):
    api.truncated_paths.add(SECOND_RECORDING)

    output = api.run_import(fails=True)

    assert "Run the command again to resume" in output
    assert api.requested_paths.count(SECOND_RECORDING) == 2


def test_failed_download_resumes_with_missing_files(api, tmp_path):
    api.truncated_paths.add(SECOND_RECORDING)
    api.run_import(fails=True)
    api.truncated_paths.clear()
    api.requested_paths.clear()

    api.run_import()

    assert api.requested_paths == [SECOND_RECORDING]
    assert {"bis": 41} in [frame.values for frame in read_frames(tmp_path / "out.jsonl")]


@pytest.mark.parametrize(("status", "attempts"), [(404, 1), (429, 2), (503, 2)])
def test_only_transient_http_errors_are_retried(api, status, attempts):
    api.statuses[SECOND_RECORDING] = status

    assert f"HTTP status {status}" in api.run_import(fails=True)
    assert api.requested_paths.count(SECOND_RECORDING) == attempts


def test_download_follows_redirects(api):
    api.statuses[SECOND_RECORDING] = 302

    api.run_import()

    assert api.requested_paths.count(FIRST_RECORDING) == 2


@pytest.mark.parametrize("limit", [10, 10_000], ids=["compressed", "decompressed"])
def test_response_over_size_limit_is_rejected(api, monkeypatch, limit):
    monkeypatch.setattr(download, "MAX_RESPONSE_BYTES", limit)
    api.files["/cases"] = b"caseid" * 10_000

    assert f"more than {limit:,} bytes" in api.run_import(fails=True)


def test_packed_recording_is_not_read_past_numeric_tracks(api):
    api.files[FIRST_RECORDING] = api.files[FIRST_RECORDING][:-1000]
    api.run_import()


@pytest.mark.parametrize(("byte_range", "reason"), [(slice(-1000), "ends inside a packet"), (slice(4, None), "VITA")])
def test_corrupt_recording_is_not_cached(api, tmp_path, byte_range, reason):
    api.files[SECOND_RECORDING] = api.files[SECOND_RECORDING][byte_range]

    assert reason in api.run_import(fails=True)
    assert not (tmp_path / "cache" / "recordings" / "90.parquet").exists()


@pytest.fixture
def legacy_cache(api, tmp_path):
    """A cache directory in the layout of 0.1.0. The download's records are in `out.jsonl`."""
    api.run_import()
    (tmp_path / "cache" / "recordings").rename(tmp_path / "cache" / "tracks")
    return tmp_path / "cache"


def test_legacy_cache_is_imported_with_warning(orcast, legacy_cache, tmp_path):
    output = orcast("import", "vitaldb", legacy_cache, "--out", tmp_path / "legacy.jsonl").output

    assert "may be shifted" in output
    assert (tmp_path / "legacy.jsonl").read_text() == (tmp_path / "out.jsonl").read_text()


@pytest.mark.usefixtures("legacy_cache")
def test_download_supersedes_legacy_cache(api):
    output = api.run_import()

    assert "may be shifted" not in output
    assert api.requested_paths.count(FIRST_RECORDING) == 2


def test_html_response_is_not_cached_as_table(api, tmp_path):
    api.files["/cases"] = b"<html>Sign in to this network</html>"

    assert "did not return VitalDB's clinical table" in api.run_import(fails=True)
    assert not (tmp_path / "cache" / "cases.csv").exists()


@pytest.mark.reference
def test_reference_directory_imports_in_documentation_order(orcast, reference_data, tmp_path):
    orcast("import", "vitaldb", reference_data / "vitaldb", "--cases", 200, "--out", tmp_path / "out.jsonl")
    records = list(read_records(tmp_path / "out.jsonl"))
    times = [record.documented_at for record in records]
    assert times == sorted(times)
    cases = History.from_charts(build_charts(records).values()).cases

    assert len(cases) > 190
    assert 25 < sum(case.chart.get_last_vitals_time(case.stop) is not None for case in cases) < 70
