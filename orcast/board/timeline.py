"""Builds the rows of the page's timeline: a room, with a bar for each of its cases."""

from collections.abc import Sequence
from datetime import datetime
from operator import attrgetter

from orcast.board.page_messages import BarState, CaseBar, EndTimeInterval, EndTimeQuantiles, EstimateMarker, TimelineRow
from orcast.board.state import RowKey, SiteState, is_running
from orcast.board.tracked_case import TrackedCase
from orcast.common.time import MINUTE
from orcast.engine.rooms.messages import build_single_case_room
from orcast.presentation.text import TextFormatter, format_room_label
from orcast.schemas.forecasts import MEDIAN_INDEX, P10_INDEX, P90_INDEX, QUANTILE_LEVELS, CaseUpdate
from orcast.schemas.rooms import Room

# The quantile index of each field of `EndTimeInterval` and `EndTimeQuantiles`.
_INTERVAL_INDICES = {"low": P10_INDEX, "high": P90_INDEX}
_QUANTILE_INDICES = {
    **_INTERVAL_INDICES,
    "lower_quartile": QUANTILE_LEVELS.index(0.25),
    "median": MEDIAN_INDEX,
    "upper_quartile": QUANTILE_LEVELS.index(0.75),
}
_STRANDED_GAP_SECONDS = 5 * MINUTE
_MAX_VITALS_AGE_SECONDS = 5 * MINUTE


def build_timeline_row(state: SiteState, key: RowKey, hours: list[float]) -> TimelineRow | None:
    """Build the row for `key`, or return None if it has nothing to display.

    Args:
        state: The site's state.
        key: The room, or the case that has no room.
        hours: The ticks of the time axis, in seconds since the epoch.
    """
    is_room = key.kind == "room"
    tracked_cases = [state.cases[case_id] for case_id in sorted(state.case_ids_by_row.get(key, ()))]
    room = state.get_room(key.name) if is_room else None
    if room is None:
        # Either the case has no room, or its room's first message has not arrived yet.
        update = next((case.update for case in tracked_cases if is_running(case.update)), None)
        if update is None:
            return None
        room = build_single_case_room(update, state.site)

    as_of = room.as_of.timestamp()
    end_times = _compute_end_times(as_of, room.remaining_quantiles, _QUANTILE_INDICES)
    listed_end_times = _compute_end_times(as_of, room.listed_quantiles, _INTERVAL_INDICES)
    bars = [bar for case in tracked_cases if (bar := _build_case_bar(state, case, room))]
    return TimelineRow(
        name=room.room,
        label=format_room_label(room.room),
        is_room=is_room,
        state=room.state,
        closed=room.closed,
        stranded=_describe_stranded_cases(state, room),
        as_of=as_of,
        end=EndTimeQuantiles(**end_times) if end_times else None,
        listed_end=EndTimeInterval(**listed_end_times) if listed_end_times else None,
        shift_ends=state.site.get_shift_ends_between(key.name if is_room else None, hours[0], hours[-1]),
        overruns=room.overruns,
        cases=sorted(_queue_stranded_cases(bars, state.now), key=attrgetter("start")),
    )


def _describe_stranded_cases(state: SiteState, room: Room) -> str | None:
    if not room.stranded:
        return None
    return TextFormatter(state.site, state.now).format_rooms_needed(room.room, len(room.stranded)).headline


def _queue_stranded_cases(bars: list[CaseBar], now: float) -> list[CaseBar]:
    """Delay a closed room's waiting cases, which have no expected times, so that they follow `now` without overlap."""
    next_free_time = max((bar.end for bar in bars if bar.state == "running"), default=now // MINUTE * MINUTE)
    queued_bars = []
    for bar in sorted(bars, key=attrgetter("start")):
        if bar.state == "stranded":
            delay = max(next_free_time + _STRANDED_GAP_SECONDS - bar.start, 0)
            bar = bar.model_copy(update={"start": bar.start + delay, "end": bar.end + delay})
            next_free_time = bar.end
        queued_bars.append(bar)
    return queued_bars


def _compute_end_times(as_of: float, remaining_minutes: Sequence[float], indices: dict[str, int]) -> dict[str, int]:
    if not remaining_minutes:
        return {}
    return {name: round(as_of + remaining_minutes[index] * MINUTE) for name, index in indices.items()}


def _build_case_bar(state: SiteState, case: TrackedCase, room: Room) -> CaseBar | None:
    """Build the bar of `case`, or return None if it does not belong on today's timeline."""
    if case.update.state == "waiting":
        return _build_waiting_bar(state, case.update, room)
    if case.update.state == "finished":
        return _build_finished_bar(state, case.update)
    return _build_running_bar(state, case, room)


def _build_waiting_bar(state: SiteState, update: CaseUpdate, room: Room) -> CaseBar | None:
    scheduled_time = _to_timestamp(update.scheduled_start or update.booked_at)
    if update.case_id in room.stranded:
        start = scheduled_time or state.now
        minutes = update.quantiles[MEDIAN_INDEX] if update.quantiles else 0.0
        return _create_bar(update, "stranded", start, round(start + minutes * MINUTE))
    for room_case in room.cases:
        if room_case.case_id == update.case_id:
            start, end = room_case.expected_start.timestamp(), room_case.expected_end.timestamp()
            return _create_bar(update, "waiting", start, end)
    is_known_to_room = update.as_of <= room.as_of
    get_day_end = state.site.get_day_end
    if scheduled_time and is_known_to_room and get_day_end(scheduled_time) == get_day_end(state.now):
        return _create_bar(update, "left-out", scheduled_time, scheduled_time)
    return None


def _build_finished_bar(state: SiteState, update: CaseUpdate) -> CaseBar | None:
    start = _to_timestamp(update.started_at)
    end = _to_timestamp(update.ended_at)
    if start and end and state.site.get_day_end(end) > state.now:
        return _create_bar(update, "finished", start, max(start, end))
    return None


def _build_running_bar(state: SiteState, case: TrackedCase, room: Room) -> CaseBar | None:
    update = case.update
    start = _to_timestamp(update.started_at)
    if not (start and is_running(update)):
        return None
    last_vitals_time = _to_timestamp(update.last_vitals_at)
    is_monitored = last_vitals_time is not None and last_vitals_time > state.now - _MAX_VITALS_AGE_SECONDS
    is_listed = any(room_case.case_id == update.case_id for room_case in room.cases)
    is_known_to_room = room.as_of.timestamp() > case.steps[0].as_of + MINUTE
    if is_known_to_room and not is_listed and not is_monitored:
        # The site engine has dropped the case from the room's schedule, so its stop was never charted.
        return _create_bar(update, "unstopped", start, last_vitals_time or start)
    step = case.steps[-1]
    forecast_fields = {
        "low": round(step.low),
        "high": round(step.high),
        "as_of": step.as_of,
        "estimate": _find_active_estimate(state, case),
    }
    return _create_bar(update, "running", start, round(step.end)).model_copy(update=forecast_fields)


def _create_bar(update: CaseUpdate, bar_state: BarState, start: float, end: float) -> CaseBar:
    return CaseBar(
        id=update.case_id,
        scheduled=_to_timestamp(update.scheduled_start),
        unfamiliar=update.unfamiliar,
        fallback=update.fallback,
        state=bar_state,
        start=start,
        end=end,
    )


def _find_active_estimate(state: SiteState, case: TrackedCase) -> EstimateMarker | None:
    """Return the room's own estimate, unless its end passed more than `estimate_grace_minutes` ago."""
    estimate = case.estimate
    if estimate and estimate.end and state.now < estimate.end + state.site.estimate_grace_minutes * MINUTE:
        return EstimateMarker(entered_at=estimate.entered_at, end=estimate.end)
    return None


def _to_timestamp(time: datetime | None) -> float | None:
    return time.timestamp() if time else None
