"""Construction of a `SchedulingProblem` from charts: selects the site, the day and the as-of time."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from datetime import date, timedelta
from typing import TYPE_CHECKING, NamedTuple

from orcast.charts.chart import END_OF_TIME, Chart, build_charts
from orcast.common.errors import OrcastError
from orcast.common.limits import MAX_CASE_MINUTES
from orcast.common.time import MINUTE, is_undated, to_utc_datetime
from orcast.config.sites import Site, resolve_site_name
from orcast.engine.cases.engine import CaseEngine
from orcast.models.forecaster import Forecaster
from orcast.optimization.problem import SchedulingProblem
from orcast.schemas.forecasts import CaseUpdate
from orcast.schemas.records import SPANS, CaseRecord, Span

if TYPE_CHECKING:
    from orcast.models.deferred_model import DeferredModel
    from orcast.models.model import Model

# Unscheduled bookings get documentation times this far apart, to preserve their order.
_BOOKING_ORDER_STEP_SECONDS = 0.001


def normalize_booking_list(
    charts: Collection[Chart], site: Site, day: date | None, *, may_have_started: bool
) -> tuple[Collection[Chart], list[str]]:
    """Convert a scheduler's list to plain bookings, if it has no dates or has its schedule in Start and End columns.

    Returns:
        The converted charts, or `charts` if neither applies, and notes on the assumptions made.

    Raises:
        OrcastError: If the list has no dates and `day` is None.
    """
    booked_charts = [
        (chart, booking) for chart in charts if (booking := chart.get_booking(END_OF_TIME)) and not booking.cancelled
    ]
    bookings = [booking for _, booking in booked_charts]
    has_schedule = any(booking.scheduled_start for booking in bookings)
    is_undated_list = any(is_undated(booking.documented_at.timestamp()) for booking in bookings)
    notes = []
    if not has_schedule and not may_have_started:
        scheduled_bookings = [_infer_schedule_from_milestones(chart, booking) for chart, booking in booked_charts]
        if scheduled_bookings and all(booking.scheduled_start for booking in scheduled_bookings):
            bookings = scheduled_bookings
            notes.append("The list has no scheduled starts, so its start times are taken as the schedule.")
    if is_undated_list:
        if day is None:
            raise OrcastError("the list has no dates; give the date that it is for")
        bookings = [_assign_date(booking, site, day) for booking in bookings]
    return (build_charts(bookings).values() if notes or is_undated_list else charts), notes


def _infer_schedule_from_milestones(chart: Chart, booking: CaseRecord) -> CaseRecord:
    times = {name: entry.occurred_time for name, entry in chart.get_milestones(END_OF_TIME).items()}
    for span in SPANS.values():
        if span.start in times:
            duration_minutes = max(times.get(span.stop, 0.0) - times[span.start], 0.0) / MINUTE
            schedule = {
                "scheduled_start": to_utc_datetime(times[span.start]),
                "scheduled_minutes": booking.scheduled_minutes or duration_minutes,
            }
            return booking.model_copy(update=schedule)
    return booking


def _assign_date(booking: CaseRecord, site: Site, day: date) -> CaseRecord:
    times = {"documented_at": to_utc_datetime(site.to_timestamp(day, site.day_starts))}
    if booking.scheduled_start:
        times["scheduled_start"] = to_utc_datetime(
            site.to_timestamp(day, site.to_local_datetime(booking.scheduled_start.timestamp()).time())
        )
    return booking.model_copy(update=times)


class _CaseSummary(NamedTuple):
    """A case's final state. `start_documented_at` is infinity if no start was documented."""

    chart: Chart
    booking: CaseRecord
    day: date
    start_documented_at: float
    has_ended: bool

    @property
    def is_pending(self) -> bool:
        return self.start_documented_at == math.inf and not self.has_ended


def select_site(charts: Collection[Chart], sites: Mapping[str, Site], site_name: str | None) -> str:
    """Return `site_name` or, if it is None, the only site that has bookings in `charts`.

    Raises:
        OrcastError: If there is no booking, the choice is ambiguous, or the site is not in `sites`.
    """
    booked_sites = sorted(
        {resolve_site_name(booking.site, sites) for chart in charts if (booking := chart.get_booking(END_OF_TIME))}
    )
    if not booked_sites:
        raise OrcastError("there are no bookings to plan")
    if site_name is None and len(booked_sites) > 1:
        raise OrcastError(f"the bookings are for several sites; name one of {', '.join(booked_sites)} with --site")
    site_name = site_name or booked_sites[0]
    if site_name not in sites:
        raise OrcastError(f"the settings have no site {site_name!r}; they have {', '.join(sites)}")
    return site_name


def build_problem(
    charts: Collection[Chart],
    model: Model | DeferredModel,
    site_name: str,
    site: Site,
    day: date | None = None,
    as_of: float | None = None,
) -> SchedulingProblem:
    """Build the scheduling problem of one day from the records known at a given time.

    Args:
        charts: The cases, of any site and day.
        model: Supplies the duration estimates and site parameters.
        site_name: The site to plan.
        site: Its settings.
        day: The working day. The default is the next one that has pending cases.
        as_of: The cutoff, in seconds since the epoch. By default, a day in progress is taken as of its latest record,
            and a past day as of just before its first case.

    Raises:
        OrcastError: If the site has no booking, or `as_of` is after the end of `day`.
    """
    charts, notes = normalize_booking_list(charts, site, day, may_have_started=as_of is not None)
    cases = [case for chart in charts if (case := _summarize_case(chart, model.span, site_name, site))]
    if not cases:
        raise OrcastError(f"site {site_name} has no bookings to plan")
    day = day or _select_next_day(cases, site, as_of)
    day_start = site.to_timestamp(day, site.day_starts)
    if as_of is not None and as_of >= site.get_day_end(day_start):
        raise OrcastError(
            f"the time {site.to_local_datetime(as_of):%Y-%m-%d %H:%M} is after the end of the working day {day}; "
            "give a time on that day or before it"
        )

    started_cases = [case for case in cases if case.day == day and case.start_documented_at < math.inf]
    cutoff = END_OF_TIME if as_of is None else as_of
    if as_of is None and started_cases:
        latest_record_time = max(
            case.chart.last_documented_time for case in cases if case.day <= day or not case.is_pending
        )
        has_day_ended = all(case.has_ended for case in cases if case.day == day)
        if has_day_ended or latest_record_time >= site.get_day_end(day_start):
            cutoff = min(case.start_documented_at for case in started_cases) - 1
            notes.append("This day is over. It is planned as it stood before its first case began.")
        else:
            as_of = latest_record_time

    if as_of is not None and as_of > day_start:
        timestamp = math.ceil(as_of / MINUTE) * MINUTE
        updates = _replay_updates([case.chart for case in cases], model, timestamp)
    else:
        timestamp = day_start
        bookings = _select_bookings(day, cases, cutoff, site_name, site)
        if (
            not bookings
            and as_of is not None
            and (bookings := _select_bookings(day, cases, END_OF_TIME, site_name, site))
        ):
            # A spreadsheet has no booking times.
            notes.append("No booking is dated before the time that you gave, so all of the day's bookings are used.")
        updates = _estimate_bookings(bookings, model, timestamp)
    updates = [update for update in updates if _is_same_site(update.site, site_name)]
    return SchedulingProblem(site_name, site, model.habits, timestamp, updates, notes=notes)


def _is_same_site(booked_site: str, site_name: str) -> bool:
    return resolve_site_name(booked_site, [site_name]) == site_name


def _summarize_case(chart: Chart, span: Span, site_name: str, site: Site) -> _CaseSummary | None:
    booking = chart.get_booking(END_OF_TIME)
    if booking is None or not _is_same_site(booking.site, site_name):
        return None
    milestones = chart.get_milestones(END_OF_TIME)
    has_ended = span.stop in milestones or booking.cancelled
    if start := milestones.get(span.start):
        return _CaseSummary(chart, booking, site.get_working_day(start.occurred_time), start.documented_time, has_ended)
    return _CaseSummary(chart, booking, _get_booking_day(booking, site), math.inf, has_ended)


def _get_booking_day(booking: CaseRecord, site: Site) -> date:
    if booking.scheduled_start:
        return site.get_working_day(booking.scheduled_start.timestamp())
    return site.to_local_datetime(booking.documented_at.timestamp()).date()


def _select_next_day(cases: Sequence[_CaseSummary], site: Site, as_of: float | None) -> date:
    if as_of is not None:
        today = site.get_working_day(as_of)
        days = [case.day for case in cases if case.start_documented_at > as_of and not case.booking.cancelled]
        return min((day for day in days if day >= today), default=today)
    # A case booked before the last worked day was never performed, so it is not pending.
    last_worked_day = max((case.day for case in cases if case.start_documented_at < math.inf), default=date.min)
    pending_cases = [case for case in cases if case.is_pending and case.day >= last_worked_day]
    scheduled_cases = [case for case in pending_cases if case.booking.scheduled_start]
    return min((case.day for case in scheduled_cases or pending_cases), default=max(case.day for case in cases))


def _select_bookings(
    day: date, cases: Sequence[_CaseSummary], cutoff: float, site_name: str, site: Site
) -> list[CaseRecord]:
    """Return the bookings for `day` known at `cutoff`. As on the board, an unscheduled one applies from when it was
    made.
    """
    previous_day_start = site.to_timestamp(day - timedelta(days=1), site.day_starts)
    known_bookings = [(case, case.chart.get_booking(cutoff)) for case in cases]
    active_bookings = [
        (case, booking)
        for case, booking in known_bookings
        if booking and _is_same_site(booking.site, site_name) and not booking.cancelled
    ]
    bookings = []
    for case, booking in active_bookings:
        if booking.scheduled_start:
            is_for_day = _get_booking_day(booking, site) == day
        else:
            is_recent = (
                booking.documented_at.timestamp() > previous_day_start and _get_booking_day(booking, site) <= day
            )
            is_for_day = is_recent and (case.is_pending or case.day >= day)
        if is_for_day:
            bookings.append(booking)
    return bookings


def _estimate_bookings(bookings: Sequence[CaseRecord], model: Forecaster, day_start: float) -> list[CaseUpdate]:
    """Return the case engine's update for each of `bookings`, as if all were made just before `day_start`."""
    engine = CaseEngine(model, {}, now=day_start - MINUTE, emit_provisional=False)
    for index, booking in enumerate(bookings):
        booked_at = day_start - MINUTE + (index + 1) * _BOOKING_ORDER_STEP_SECONDS
        engine.accept_record(booking.model_copy(update={"documented_at": to_utc_datetime(booked_at)}))
    return engine.advance_to(day_start).updates


def _replay_updates(charts: Sequence[Chart], model: Forecaster, timestamp: float) -> list[CaseUpdate]:
    """Return the case engine's latest update for each of `charts` at `timestamp`, a whole minute."""
    engine = CaseEngine(model, {}, now=timestamp - MINUTE, emit_provisional=False)
    for chart in charts:
        booking = chart.get_booking(timestamp)
        due_time = booking.scheduled_start.timestamp() if booking and booking.scheduled_start else 0.0
        if max(chart.last_documented_time, due_time) > timestamp - MAX_CASE_MINUTES * MINUTE:
            engine.add_chart(chart)
    latest_updates = {update.case_id: update for update in engine.advance_to(timestamp).updates}
    return list(latest_updates.values())
