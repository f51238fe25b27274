"""The examples in the README and docs/ work as written."""

import csv
import json
import re
import shutil
import tomllib
from contextlib import closing
from pathlib import Path

import click
import openpyxl
import pytest
from pydantic import TypeAdapter

from orcast.analytics.scenarios.definition import load_scenario
from orcast.board.access.settings import BoardSettings
from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.cli.main import main
from orcast.common.time import to_utc_datetime
from orcast.config.settings_file import SECTIONS, load_section
from orcast.config.sites import Site
from orcast.connectors.hl7.settings import Hl7Settings
from orcast.connectors.notes.settings import NoteSettings
from orcast.connectors.table.options import ColumnMapping
from orcast.evaluation.settings import EvaluationSettings
from orcast.notify.settings import NotifySettings
from orcast.schemas.record_files import write_records
from orcast.schemas.records import parse_record
from orcast.simulator.hospital.scheduling import simulate
from tests.cli.documentation import CHECKOUT, PAGES, find_code_blocks, find_commands, read_page, read_readme_section
from tests.streams.harness import ORCAST_COMMAND, SETTINGS, Deployment, WorkerProcess

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(CHECKOUT).as_posix())
ALL_PAGES_TEXT = "\n".join(page.read_text() for page in PAGES)
RUNNABLE_PAGES = [
    "guides/estimates.md",
    "guides/evaluation.md",
    "guides/planning.md",
    "guides/procedure-codes.md",
    "guides/review.md",
    "reference/tables.md",
]
SECTION_TYPES = {
    "sites": dict[str, Site],
    "board": BoardSettings,
    "hl7": Hl7Settings,
    "notes": NoteSettings,
    "evaluation": EvaluationSettings,
    "notify": NotifySettings,
}


@pytest.fixture
def working_directory(tmp_path, small_model, monkeypatch):
    """Change to a directory with the files that the manual assumes."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(small_model, "model")
    Path("sites.toml").write_text(SETTINGS)
    records = list(simulate(60, 2))
    write_records(Path("records.jsonl"), records)
    Path("archive").mkdir()
    write_records(Path("archive/days.jsonl"), simulate(20, 2, rooms=3))
    cases = History.from_charts(build_charts(records).values()).cases
    rows = [["case_id", "procedure", "code", "anaesthesia_start", "anaesthesia_stop"]] + [
        [
            n,
            case.booking.procedure,
            f"code {n % 4}",
            to_utc_datetime(case.start).isoformat(),
            to_utc_datetime(case.stop).isoformat(),
        ]
        for n, case in enumerate(cases)
    ]
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for name in ("tomorrow.xlsx", "last-year.xlsx"):
        workbook.save(name)
    for name in ("tomorrow.csv", "coded.csv"):
        with Path(name).open("w", newline="") as file:
            csv.writer(file).writerows(rows)


@pytest.mark.parametrize("name", RUNNABLE_PAGES)
def test_page_commands_write_their_outputs(name, orcast, working_directory):
    for arguments in find_commands(read_page(name)):
        orcast(*arguments, *["--preset", "quick"] * (arguments[0] == "train"))
        assert "--out" not in arguments or Path(arguments[arguments.index("--out") + 1]).stat().st_size


@pytest.mark.services
def test_kafka_examples_produce_alerts(orcast, working_directory, tmp_path, monkeypatch, capsys):
    write_records(Path("day.jsonl"), records := list(simulate(8, 2)))
    [*worker, in_background], publish, subscribe = find_commands(read_readme_section("Through Kafka"))
    assert in_background == "&"
    with closing(Deployment(tmp_path, None)) as deployment:
        monkeypatch.setenv("ORCAST_PREFIX", deployment.connection.prefix)
        deployment.workers.append(
            WorkerProcess([*ORCAST_COMMAND, *worker], deployment.environment, tmp_path / "log", directory=tmp_path)
        )
        orcast(*publish)
        deployment.wait_for_clock(records[-1].documented_at.timestamp())
        first = json.loads(orcast(*subscribe, "--until-idle", 0).stdout.splitlines()[0])
        exec(find_code_blocks(read_page("reference/streams.md"), "python")[0], {})
        assert f"raised {first['message']}" in capsys.readouterr().out
        for arguments in find_commands(read_page("reference/streams.md").split("## Rejections")[1]):
            orcast(*arguments)


@for_each_page
def test_documented_options_exist(page):
    for words in find_commands(page.read_text()):
        command = main
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), words.pop(0))
        known_options = {name for parameter in command.params for name in parameter.opts + parameter.secondary_opts}
        assert {word for word in words if word.startswith("--")} <= known_options


@for_each_page
def test_example_records_are_valid(page):
    for line in "".join(find_code_blocks(page.read_text(), "jsonl")).splitlines():
        assert parse_record(line).case_id


@for_each_page
def test_example_settings_are_valid(page, tmp_path):
    for block in find_code_blocks(page.read_text(), "toml"):
        (path := tmp_path / "example.toml").write_text(block)
        sections = tomllib.loads(block)
        if "columns" in sections:
            assert ColumnMapping.load(path).columns
        elif "closed_rooms" in sections:
            assert load_scenario(path).closed_rooms
        else:
            assert all(load_section(path, name, SECTION_TYPES[name]) for name in sections)


@pytest.mark.parametrize("section", SECTIONS)
def test_every_key_of_the_settings_is_described(section):
    schema = TypeAdapter(SECTION_TYPES[section]).json_schema()
    keys = {key for table in (schema, *schema.get("$defs", {}).values()) for key in table.get("properties", {})}
    code_pattern = r"[`.]{0}[`.\]]|\b{0} =|\.{0}\b"
    assert keys and not [key for key in keys if not re.search(code_pattern.format(key), ALL_PAGES_TEXT)]


def test_every_command_is_mentioned():
    names = main.list_commands(click.Context(main))

    assert [name for name in names if f"orcast {name}" not in ALL_PAGES_TEXT] == []


def test_index_links_to_every_page():
    paths = {page.relative_to(CHECKOUT / "docs").as_posix() for page in PAGES[1:]} - {"index.md"}

    assert [path for path in paths if f"({path})" not in read_page("index.md")] == []


def test_named_source_files_exist():
    paths = "\n".join(str(path) for name in ("orcast", "tests", "examples") for path in (CHECKOUT / name).rglob("*.py"))

    assert [name for name in re.findall(r"`([\w/]+\.py)`", ALL_PAGES_TEXT) if f"/{name}" not in paths] == []


def test_named_benchmarks_exist():
    names = re.findall(r"-m benchmarks\.(\w+)", ALL_PAGES_TEXT)

    assert [name for name in names if not (CHECKOUT / "benchmarks" / f"{name}.py").exists()] == []


def test_named_metrics_exist():
    source_text = "".join(path.read_text() for path in (CHECKOUT / "orcast").rglob("*.py"))
    metrics = re.findall(r"`(orcast_\w+)`", ALL_PAGES_TEXT)

    assert [name for name in metrics if f'"{name.removesuffix("_total")}"' not in source_text] == []


@pytest.mark.parametrize("page", [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_outside_site_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
