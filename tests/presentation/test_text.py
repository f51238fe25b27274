"""Labels, times and alert text."""

import pytest

from orcast.presentation.text import AlertText, TextFormatter, format_room_label
from tests.site_builders import (
    SITE,
    parse_local_time,
)


@pytest.mark.parametrize(
    ("room", "expected"),
    [
        ("1", "Room 1"),
        ("04B", "Room 04B"),
        ("A", "Room A"),
        ("OR 1", "OR 1"),
        ("Room 1", "Room 1"),
        ("手術室1", "手術室1"),
    ],
)
def test_room_name_without_word_gets_prefix(room, expected):
    assert format_room_label(room) == expected


@pytest.mark.parametrize(
    ("time_text", "day", "expected"),
    [("23:59", "2027-03-02", "23:59"), ("00:10", "2027-03-03", "Wed 00:10"), ("09:00", "2027-03-09", "9 Mar 09:00")],
)
def test_formatted_time_includes_day_unless_today(time_text, day, expected):
    formatter = TextFormatter(SITE, parse_local_time("23:30"))

    assert formatter.format_time(parse_local_time(time_text, day)) == expected


@pytest.mark.parametrize(
    ("now", "expected_end", "headline"),
    [
        ("13:00", "15:51", "OR 1 will need relief at 15:00"),
        ("13:00", "14:52", "OR 1 may not need relief at 15:00"),
        ("15:06", "15:51", "OR 1 has needed relief since 15:00"),
    ],
)
def test_relief_headline_is_consistent_with_forecast(now, expected_end, headline):
    text = TextFormatter(SITE, parse_local_time(now)).format_relief_needed(
        "OR 1", parse_local_time("15:00"), parse_local_time(expected_end)
    )

    assert text.message == f"{headline}. It should finish at about {expected_end}."


@pytest.mark.parametrize("label", ["OR 1", "St. Mary 2"])
def test_alert_text_round_trips_through_message(label):
    formatter = TextFormatter(SITE, parse_local_time("13:00"))
    texts = [
        formatter.format_case_issue(label, "dead_feed", parse_local_time("12:40")),
        formatter.format_finishing_expired(label),
    ]

    assert [AlertText.from_message(text.message, label) for text in texts] == texts
