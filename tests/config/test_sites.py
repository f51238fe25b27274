"""Parsing and validation of site settings."""

import re
from pathlib import Path

import pytest

from orcast.common.errors import OrcastError
from orcast.common.time import DAY
from orcast.config.settings_file import load_sites
from orcast.config.sites import Site
from tests.site_builders import (
    parse_local_time,
)

SITE_HEADER = '[sites.main]\ntimezone = "America/Chicago"\n'
DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def load_site(directory, text):
    (directory / "settings.toml").write_text(text)
    return load_sites(directory / "settings.toml")["main"]


@pytest.fixture
def documented_site(tmp_path):
    """The site in the settings page's example of weekday and date overrides."""
    pages = (path.read_text() for path in sorted(DOCS_DIRECTORY.rglob("settings.md")))
    blocks = (block for page in pages for block in re.findall(r"```toml\n(.*?)```", page, re.DOTALL))
    return load_site(tmp_path, next(block for block in blocks if "weekdays" in block))


@pytest.mark.parametrize(
    ("room", "day", "expected_times"),
    [
        (None, "2027-03-02", ["15:00", "17:00"]),
        ("OR 9", "2027-03-06", ["13:00"]),
        ("OR 9", "2027-03-07", []),
        ("OR 4", "2027-03-02", ["19:00"]),
        ("OR 4", "2027-03-05", ["15:00"]),
        ("OR 4", "2027-12-24", ["12:00"]),
    ],
)
def test_shift_ends_follow_override_precedence(documented_site, room, day, expected_times):
    midnight = parse_local_time("00:00", day)

    shift_ends = documented_site.get_shift_ends_between(room, midnight, midnight + DAY)

    assert shift_ends == [parse_local_time(time_text, day) for time_text in expected_times]


def test_site_round_trips_through_json(documented_site):
    assert Site.model_validate_json(documented_site.model_dump_json()) == documented_site


def test_common_time_formats_are_parsed(tmp_path):
    midnight = parse_local_time("00:00")

    site = load_site(tmp_path, SITE_HEADER + 'shift_ends = ["24:00", " 7:30", 15:00:00, "15:00"]\nweekdays.Sat = []')

    assert site.get_shift_ends_between(None, midnight, midnight + DAY) == [
        parse_local_time("07:30"),
        parse_local_time("15:00"),
        midnight + DAY,
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("shift_ends = [15]", "24-hour clock"),
        ('shift_ends = ["1500"]', "24-hour clock"),
        ('shift_ends = ["15:00Z"]', "24-hour clock"),
        ('shift_ends = ["25:00"]', "hour must be"),
        ('shift_end = ["15:00"]', "shift_end"),
        ('dates.86400 = ["12:00"]', "86400"),
        ("weekdays.weekend = []", "saturday"),
        ("alerts.shift_overrun.raise_at = 0.3", "raise_at"),
        ("alerts.shift_overrun.clear_at = 0.8", "below raise_at"),
    ],
)
def test_invalid_setting_raises_error(tmp_path, line, message):
    with pytest.raises(OrcastError, match=message):
        load_site(tmp_path, SITE_HEADER + line)
