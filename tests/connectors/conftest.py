"""Fixtures that run `orcast import` and expose its result."""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from pathlib import Path

import pytest

from orcast.charts.chart import END_OF_TIME, build_charts
from orcast.schemas.record_files import read_records
from tests.streams.conftest import deployment, empty_deployment  # noqa: F401


@dataclass
class ImportResult:
    """The console output of an import, the path and text of its records file, and the parsed records."""

    output: str
    path: Path
    text: str
    records: list

    def filter_records(self, kind):
        return [record for record in self.records if record.kind == kind]

    @property
    def bookings(self):
        """The last booking of each case, by case id."""
        return {record.case_id: record for record in self.filter_records("case")}

    @property
    def event_times(self):
        """The ISO 8601 time of each event, by case id and event name."""
        return {(event.case_id, event.name): event.occurred_at.isoformat() for event in self.filter_records("event")}

    @cached_property
    def charts(self):
        return build_charts(self.records)

    @property
    def entries(self):
        """The final chart entries, by case id."""
        return {case_id: chart.get_valid_entries(0, END_OF_TIME) for case_id, chart in self.charts.items()}

    @property
    def case_ids_by_heart_rate(self):
        """The case id of each heart rate value in the final charts."""
        return {
            entry.values["heart_rate"]: case_id
            for case_id, entries in self.entries.items()
            for entry in entries
            if "heart_rate" in (entry.values or ())
        }


@pytest.fixture
def run_import(orcast, tmp_path):
    """A function that imports text, bytes, a path or a list of those, and returns an `ImportResult`."""
    file_numbers = count()

    def to_path(content):
        if isinstance(content, Path):
            return content
        path = tmp_path / f"input-{next(file_numbers)}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def run_command(source, contents, *options, zone="America/Chicago", fails=False):
        paths = map(to_path, contents if isinstance(contents, list) else [contents])
        output_path = tmp_path / f"records-{next(file_numbers)}.jsonl"
        result = orcast("import", source, *paths, "--timezone", zone, "--out", output_path, *options, fails=fails)
        assert output_path.exists() != fails
        if fails:
            return ImportResult(result.output, output_path, "", [])
        text = output_path.read_text(encoding="utf-8")
        return ImportResult(result.output, output_path, text, list(read_records(output_path)))

    return run_command


@pytest.fixture
def import_table(run_import):
    return partial(run_import, "table")


@pytest.fixture
def write_toml(tmp_path):
    def write_file(text):
        (tmp_path / "settings.toml").write_text(text)
        return tmp_path / "settings.toml"

    return write_file


@pytest.fixture
def import_hl7(run_import, write_toml):
    """A function that imports HL7 messages as one file. `settings` is the text of a settings file."""

    def import_messages(*messages, settings=None, fails=False):
        options = ["--config", write_toml(settings)] if settings else []
        return run_import("hl7", "".join(messages), *options, fails=fails)

    return import_messages
