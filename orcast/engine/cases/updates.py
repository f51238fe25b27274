"""Construction of `CaseUpdate` messages for the site engine, and of an ended case's final forecast."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, TypeVar

from orcast.charts.chart import END_OF_TIME, Chart
from orcast.charts.recovery import find_recovery_times
from orcast.charts.room_estimates import find_room_estimate
from orcast.charts.room_moves import find_room_move
from orcast.charts.state_intervals import StateInterval, build_blank_booking
from orcast.charts.vitals_frames import ceil_to_minute
from orcast.common.time import MINUTE, to_utc_datetime
from orcast.config.sites import resolve_site_name
from orcast.engine.cases.compact_updates import CompactUpdate, TickChanges
from orcast.engine.cases.forecasts import DurationEstimate
from orcast.models.forecaster import Forecaster, ForecastRequest
from orcast.schemas.forecasts import CaseUpdate, Forecast
from orcast.schemas.records import RECOVERY_EVENTS, ROOM_ESTIMATE, CaseRecord

_CLOSING_MILESTONES = ("procedure_finish", "extubation", "room_out")
# Names omitted from `CaseUpdate.ignored`, since no model is expected to use them. `room_out` follows the forecast end.
_UNREPORTED_IGNORED_NAMES = (ROOM_ESTIMATE, "room_out", *RECOVERY_EVENTS)
_MAX_NAMES = 50

_CaseMessage = TypeVar("_CaseMessage", Forecast, CaseUpdate)


def resolve_message_sites(messages: Iterable[_CaseMessage], site_names: Collection[str]) -> list[_CaseMessage]:
    """Return `messages` with each `site` spelt as in `site_names`, which is the key that routes them."""
    return [
        message
        if message.site in site_names or (name := resolve_site_name(message.site, site_names)) == message.site
        else message.model_copy(update={"site": name})
        for message in messages
    ]


def _find_first_booking_time(chart: Chart, room: str | None) -> float:
    """Return the time at which the case was first booked into `room`, or infinity."""
    for entry in chart.get_state_entries():
        if entry.booking and entry.booking.room == room:
            return entry.documented_time
    return math.inf


def _build_common_fields(chart: Chart, booking: CaseRecord, start: float | None, timestamp: float) -> dict[str, Any]:
    """Return the fields that every update has."""
    booked_at = _find_first_booking_time(chart, booking.room)
    recovery_times = find_recovery_times(chart, timestamp)
    return {
        "case_id": chart.case_id,
        "site": booking.site,
        "room": booking.room or None,
        "procedure": booking.procedure,
        "service": booking.service,
        "surgeon": booking.surgeon,
        "anaesthetist": booking.anaesthetist,
        "pinned": booking.pinned,
        "urgency": booking.urgency,
        "scheduled_start": booking.scheduled_start and to_utc_datetime(booking.scheduled_start.timestamp()),
        "scheduled_minutes": booking.scheduled_minutes or None,
        "booked_at": to_utc_datetime(booked_at) if booked_at <= timestamp else None,
        "started_at": _to_optional_datetime(start),
        "bypasses_recovery": booking.bypasses_recovery,
        "recovery_in_at": _to_optional_datetime(recovery_times.in_time),
        "recovery_out_at": _to_optional_datetime(recovery_times.out_time),
    }


def _build_move_fields(chart: Chart, timestamp: float) -> dict[str, Any]:
    move = find_room_move(chart, timestamp)
    return {"moved_at": to_utc_datetime(move.moved_at), "has_original_start": move.has_original_start} if move else {}


def _find_vitals_times(chart: Chart, timestamp: float) -> tuple[float | None, float | None]:
    """Return the last minute with vitals up to `timestamp`, and the minutes since the one before it."""
    last_vitals_at = chart.get_last_vitals_time(timestamp)
    if last_vitals_at and (previous_vitals_at := chart.get_last_vitals_time(last_vitals_at - MINUTE)):
        return last_vitals_at, (last_vitals_at - previous_vitals_at) / MINUTE
    return last_vitals_at, None


def _build_liveness_fields(chart: Chart, timestamp: float) -> dict[str, Any]:
    """Return the last-record times at `timestamp`, from which the site engine detects a stale feed."""
    last_vitals_at, vitals_gap_minutes = _find_vitals_times(chart, timestamp)
    return {
        "last_vitals_at": _to_optional_datetime(last_vitals_at),
        "vitals_gap_minutes": vitals_gap_minutes,
        "last_event_at": _to_optional_datetime(chart.get_last_documented_time("event", timestamp)),
        "last_medication_at": _to_optional_datetime(chart.get_last_documented_time("medication", timestamp)),
        "has_procedure_start": chart.get_first_documented_time("event", "procedure_start") <= timestamp,
        "last_booking_at": _to_optional_datetime(chart.get_last_documented_time("case", timestamp)),
    }


def _to_optional_datetime(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else to_utc_datetime(timestamp)


def build_state_change_update(
    chart: Chart, interval: StateInterval, timestamp: float, estimate: DurationEstimate
) -> CaseUpdate:
    """Return the update that publishes the non-running `interval` at `timestamp`."""
    return CaseUpdate(
        **_build_common_fields(chart, interval.booking, interval.start, timestamp),
        **_build_liveness_fields(chart, timestamp),
        **(_build_move_fields(chart, timestamp) if interval.state == "waiting" else {}),
        state=interval.state,
        as_of=to_utc_datetime(timestamp),
        ended_at=_to_optional_datetime(interval.stop),
        quantiles=estimate.quantiles,
        unfamiliar=estimate.is_out_of_distribution,
        fallback=estimate.failure is not None,
    )


def build_future_record_notice(chart: Chart, timestamp: float) -> CaseUpdate:
    """Return a notice that `chart` has records dated after `timestamp`. Its `state` is only a placeholder."""
    booking = chart.get_booking(END_OF_TIME) or build_blank_booking(chart.case_id)
    return CaseUpdate(
        case_id=chart.case_id,
        site=booking.site,
        room=booking.room or None,
        state="withdrawn",
        as_of=to_utc_datetime(timestamp),
        held_until=to_utc_datetime(chart.last_documented_time),
    )


def build_final_forecast(chart: Chart, interval: StateInterval, timestamp: float, forecaster: Forecaster) -> Forecast:
    """Return the forecast, with no distribution, that reports the end of a running case."""
    end = timestamp if interval.stop is None else interval.stop
    return Forecast(
        case_id=chart.case_id,
        site=interval.booking.site,
        room=interval.booking.room or None,
        state="withdrawn" if interval.state == "waiting" else interval.state,
        span=forecaster.span.name,
        as_of=to_utc_datetime(timestamp),
        elapsed_minutes=0.0 if interval.start is None else round(max(end - interval.start, 0) / MINUTE, 3),
        expected_end=_to_optional_datetime(interval.stop),
        model=forecaster.id,
    )


def build_running_updates(
    request: ForecastRequest,
    interval: StateInterval,
    forecasts: Sequence[Forecast],
    tick_seconds: float,
    forecaster: Forecaster,
    site_names: Collection[str],
) -> Iterator[CompactUpdate]:
    """Yield an update for each of `forecasts` that is on a tick, so that provisional ones do not affect rooms or
    alerts.
    """
    chart = request.chart
    timestamps = request.timestamps.tolist()
    if all(timestamp % tick_seconds for timestamp in timestamps):
        return
    common_fields = _build_common_fields(chart, request.booking, request.start, timestamps[0])
    common_fields |= _build_move_fields(chart, min(request.start, interval.since))
    common_fields["site"] = resolve_site_name(request.booking.site, site_names)
    names = chart.get_first_times_by_name()
    ignored_names = sorted(
        (name, documented_at)
        for (kind, name), documented_at in names.items()
        if forecaster.is_input_ignored(kind, name)
    )
    ignored_names = ignored_names[:_MAX_NAMES]
    unusable_masks = sorted(forecaster.find_unusable_inputs(request).items())
    milestones = chart.get_milestones(timestamps[-1])
    closing_times = {name: milestones[name].documented_time for name in _CLOSING_MILESTONES if name in milestones}

    def build_full_update(row: int, timestamp: float, forecast: Forecast) -> CaseUpdate:
        unknown_names = [
            name
            for name, documented_at in ignored_names
            if documented_at <= timestamp and name not in _UNREPORTED_IGNORED_NAMES
        ]
        unusable_names = [name for name, mask in unusable_masks if mask[row]]
        documented_closing_times = {
            name: ceil_to_minute(documented_at)
            for name, documented_at in closing_times.items()
            if documented_at <= timestamp
        }
        estimate = find_room_estimate(chart, timestamp)
        return CaseUpdate(
            **common_fields,
            **_build_liveness_fields(chart, timestamp),
            state="running",
            start_fault=interval.start_issue,
            as_of=forecast.as_of,
            quantiles=forecast.remaining_quantiles,
            overruns=forecast.overruns,
            leaving_at=_to_optional_datetime(max(documented_closing_times.values(), default=None)),
            left_room_at=_to_optional_datetime(documented_closing_times.get("room_out")),
            fallback=forecast.fallback,
            unfamiliar=forecast.unfamiliar,
            entries=[
                entry.name for entry in chart.get_valid_entries(timestamp - tick_seconds, timestamp) if entry.name
            ][:_MAX_NAMES],
            ignored=unknown_names + unusable_names[:_MAX_NAMES],
            room_estimate_end=_to_optional_datetime(estimate.end_time) if estimate else None,
            room_estimate_at=to_utc_datetime(estimate.estimated_at) if estimate else None,
        )

    # Apart from `TickChanges`, an update differs from the one before only if one of these times lies between them.
    new_entries = chart.get_documented_entries(timestamps[0], timestamps[-1])
    change_times = {documented_at for _, documented_at in ignored_names}
    change_times.update(
        (entry.documented_time for entry in new_entries if entry.kind != "vitals"),
        chart.revision_times,
        chart.list_repeat_times(),
        *(request.timestamps[1:][mask[1:] != mask[:-1]].tolist() for _, mask in unusable_masks),
    )
    pending_change_times = sorted(change_times, reverse=True)
    update = None
    for row, (timestamp, forecast) in enumerate(zip(timestamps, forecasts, strict=True)):
        if timestamp % tick_seconds:
            continue
        while pending_change_times and pending_change_times[-1] <= timestamp:
            pending_change_times.pop()
            update = None
        if update is None:
            update = build_full_update(row, timestamp, forecast)
            yield CompactUpdate(timestamp, chart.case_id, update)
        else:
            changes = TickChanges(forecast, *_find_vitals_times(chart, timestamp))
            yield CompactUpdate(timestamp, chart.case_id, update, changes)
