import math
import os
import random
import signal
from unittest.mock import Mock

import pytest

from orcast.charts import reader
from orcast.charts.chart import build_charts
from orcast.common.errors import OrcastError
from orcast.schemas.records import serialize_record
from orcast.simulator.hospital.scheduling import simulate


@pytest.fixture(autouse=True)
def three_reader_processes(monkeypatch):
    monkeypatch.setattr(reader, "BYTES_PER_PROCESS", 1_000)
    monkeypatch.setattr("os.cpu_count", lambda: 3)


def dump_chart(chart):
    entries = [(entry.precedence, entry.superseded_time) for entry in chart.get_documented_entries(-math.inf, math.inf)]
    frames = {
        names: (minutes.tolist(), rows.tolist())
        for names, minutes, rows in chart.vitals_frames.iter_frames(-math.inf, math.inf)
    }
    return entries, frames, chart.get_first_times_by_name(), chart.last_documented_time


@pytest.mark.parametrize("shuffled", [False, True])
def test_parallel_read_equals_sequential_read(tmp_path, shuffled):
    records = [record.model_copy(update={"case_id": f"手术 {record.case_id}"}) for record in simulate(30, 4)]
    if shuffled:
        records += records[::7]
        random.Random(0).shuffle(records)
    path = tmp_path / "records.jsonl"
    path.write_text("\r\n\r\n".join(map(serialize_record, records)), encoding="utf-8-sig")
    on_idle = Mock()

    actual = reader.read_charts(reader.split_file(path), on_idle)

    expected = build_charts(records)
    on_idle.assert_called()
    assert list(actual) == list(expected)
    assert list(map(dump_chart, actual.values())) == list(map(dump_chart, expected.values()))


def test_parallel_read_reports_first_invalid_line(tmp_path):
    lines = [serialize_record(record) for record in simulate(10, 4)]
    lines[len(lines) // 2] = lines[-1] = '{"kind":"event"}'
    (tmp_path / "records.jsonl").write_text("\n".join(lines))

    with pytest.raises(OrcastError, match=f"line {len(lines) // 2 + 1}: .*case_id"):
        reader.read_charts(reader.split_file(tmp_path / "records.jsonl"))


def kill_current_process(chunk):
    os.kill(os.getpid(), signal.SIGKILL)


def test_killed_reader_process_raises_error(tmp_path, monkeypatch):
    (tmp_path / "records.jsonl").write_text("\n".join(map(serialize_record, simulate(2, 4))))
    monkeypatch.setattr(reader, "_read_chunk", kill_current_process)

    with pytest.raises(OrcastError, match="was killed"):
        reader.read_charts(reader.split_file(tmp_path / "records.jsonl"))
