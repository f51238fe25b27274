"""`stale_feed` is raised for an outage, and not for a site with little activity."""

import math
from datetime import time

import pytest

from orcast.charts.chart import build_charts
from orcast.common.time import DAY, HOUR, MINUTE
from orcast.config.sites import Site
from orcast.simulator import hospital
from orcast.simulator.replay import replay_cases, replay_sites

SITE = hospital.SITES["main"]
OUTAGE_START = SITE.to_timestamp(hospital.FIRST_DAY, time(10))
ALL_KINDS = ["case", "event", "vitals", "medication"]


def replay_alerts(model, records, until, site=SITE):
    options = {"every_minutes": 2, "until": until}
    batches = replay_cases(build_charts(records).values(), model.fallback, {"main": site}, **options)
    return [alert for batch in replay_sites(batches, model.habits, {"main": site}, **options) for alert in batch.alerts]


def drop_records(records, kinds, since=0.0, until=math.inf):
    return [
        record for record in records if record.kind not in kinds or not since < record.documented_at.timestamp() < until
    ]


def select_feed_alerts(alerts):
    return [alert for alert in alerts if alert.type == "stale_feed"]


def replay_feed_alerts(model, records, until, site=SITE):
    return select_feed_alerts(replay_alerts(model, records, until, site))


@pytest.fixture(scope="module")
def records():
    return list(hospital.simulate(50, 5))


@pytest.fixture(
    scope="module",
    params=[
        (["vitals", "medication"], ["case", "event"], "no_records", 45),
        ([], ALL_KINDS, "no_records", 10),
        ([], ["vitals"], "no_vitals", 10),
        ([], ["event"], "no_events", 45),
        ([], ["medication"], "no_medications", 45),
    ],
    ids=["all_at_events_only_site", "all", "vitals", "events", "medications"],
)
def outage(request, model, records):
    """The alerts after a permanent outage, its expected cause, and the maximum minutes to detect it."""
    absent_kinds, stopped_kinds, cause, max_delay_minutes = request.param
    sent_records = drop_records(drop_records(records, absent_kinds), stopped_kinds, since=OUTAGE_START)
    return replay_alerts(model, sent_records, OUTAGE_START + 3.5 * HOUR), cause, max_delay_minutes


@pytest.fixture(scope="module")
def temporary_outage_alerts(model, records):
    sent_records = drop_records(records, ALL_KINDS, since=OUTAGE_START, until=OUTAGE_START + HOUR)
    return replay_alerts(model, sent_records, OUTAGE_START + 3.5 * HOUR)


@pytest.fixture(scope="module")
def unbooked_records(records):
    """The records of a site where each case is booked only as it starts."""
    first_bookings = {record.case_id: record for record in reversed(records) if record.kind == "case"}
    start_times = {
        record.case_id: record.documented_at
        for record in records
        if record.kind == "event" and record.name == "anaesthesia_start"
    }
    bookings = [
        first_bookings[case_id].model_copy(update={"documented_at": start_time})
        for case_id, start_time in start_times.items()
    ]
    return [*bookings, *drop_records(records, ["case"])]


def test_outage_is_detected_within_time_limit(outage):
    alerts, cause, max_delay_minutes = outage

    [alert] = select_feed_alerts(alerts)

    assert (alert.cause, alert.room) == (cause, None)
    assert OUTAGE_START - 30 * MINUTE < alert.since.timestamp() <= OUTAGE_START
    assert OUTAGE_START < alert.as_of.timestamp() <= OUTAGE_START + max_delay_minutes * MINUTE


def test_outage_suppresses_forecast_alerts(outage):
    alerts, _, _ = outage
    [feed_alert] = select_feed_alerts(alerts)

    later_causes = {alert.cause for alert in alerts if alert.state == "raised" and alert.as_of > feed_alert.as_of}

    assert later_causes <= {"no_start"}


def test_alert_clears_once_when_records_resume(temporary_outage_alerts):
    alerts = select_feed_alerts(temporary_outage_alerts)

    assert [alert.state for alert in alerts] == ["raised", "cleared"]
    assert alerts[1].as_of.timestamp() <= OUTAGE_START + HOUR + 2 * MINUTE


def test_overruns_are_raised_after_records_resume(temporary_outage_alerts):
    assert any(alert.type == "shift_overrun" for alert in temporary_outage_alerts)


def test_booking_during_outage_does_not_clear_alert(model, records):
    sent_records = drop_records(records, ["event", "vitals", "medication"], since=OUTAGE_START)

    [alert] = replay_feed_alerts(model, sent_records, OUTAGE_START + 3 * HOUR)

    assert (alert.state, alert.cause) == ("raised", "no_records")


def test_bookings_sent_at_case_start_raise_no_alert(model, unbooked_records):
    assert replay_feed_alerts(model, unbooked_records, OUTAGE_START + 2 * HOUR) == []


def test_booking_outage_is_detected_from_cases_without_bookings(model, unbooked_records):
    sent_records = drop_records(unbooked_records, ["case"], since=OUTAGE_START)

    [alert] = replay_feed_alerts(model, sent_records, OUTAGE_START + 2 * HOUR)

    assert alert.cause == "no_bookings"


def test_overnight_outage_is_detected_from_missing_first_starts(model, records):
    [alert] = replay_feed_alerts(model, drop_records(records, ["event", "vitals", "medication"]), OUTAGE_START)

    assert alert.as_of.timestamp() <= SITE.to_timestamp(hospital.FIRST_DAY, time(8, 15))


def test_end_of_working_day_raises_no_alert(model):
    records = drop_records(hospital.simulate(30, 6, rooms=10), ["vitals", "medication"])

    assert replay_feed_alerts(model, records, records[-1].documented_at.timestamp() + DAY) == []


def test_outage_in_two_rooms_is_below_threshold(model):
    sent_records = drop_records(hospital.simulate(6, 5, rooms=2), ALL_KINDS, since=OUTAGE_START)

    assert replay_feed_alerts(model, sent_records, OUTAGE_START + 6 * HOUR) == []


def test_disabled_alert_is_not_raised(model, records):
    site = Site(timezone=SITE.timezone, alerts={"stale_feed": {"enabled": False}})
    sent_records = drop_records(records, ALL_KINDS, since=OUTAGE_START)

    assert replay_feed_alerts(model, sent_records, OUTAGE_START + HOUR, site) == []
