"""Assembles the contents of scenario.json."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import date
from typing import Any

from orcast.analytics.blocks.usage import RoomHistory, normalize_name
from orcast.analytics.review import estimators
from orcast.analytics.review.cases import RoomDay, SiteCases, TimeRange
from orcast.analytics.scenarios.changes import PeriodSimulation
from orcast.analytics.scenarios.definition import Scenario
from orcast.analytics.scenarios.staffing import STAFFING_METRICS, measure_staffing
from orcast.common.errors import OrcastError
from orcast.common.time import HOUR, MINUTE
from orcast.config.sites import WEEKDAYS, Site
from orcast.presentation.pages import to_json_value
from orcast.presentation.text import build_natural_sort_key, format_room_label

SCENARIO_VERSION = 1

_METRICS = ("case_count", "unplaced_case_count", "overtime_hours", "idle_hours", "cost_hours")
_MAX_SUGGESTED_NAMES = 12

Totals = dict[str, float]


def build_scenario_report(
    cases: Mapping[str, SiteCases], sites: Mapping[str, Site], scenario: Scenario
) -> dict[str, Any]:
    """Simulate each site's period with and without `scenario`.

    Args:
        cases: The cases by site name.
        sites: The site settings.
        scenario: The changes.

    Returns:
        The contents of scenario.json, in JSON-compatible types.

    Raises:
        OrcastError: `scenario` names a site, room, service or block that the records lack.
    """
    histories = {}
    for name, site_cases in cases.items():
        history = RoomHistory.from_cases(site_cases.performed, sites[name])
        if history.room_days:
            histories[name] = history
    if not histories:
        raise OrcastError("a scenario needs cases with a date, a room and times, and the records have none")
    if scenario.site is not None:
        _match_names("site", [scenario.site], histories, is_required=True)
        histories = {name: histories[name] for name in _match_names("site", [scenario.site], histories)}
    _resolve_names(scenario, [case for history in histories.values() for case in history.room_days], is_required=True)
    return {
        "version": SCENARIO_VERSION,
        "changes": list(_describe_changes(scenario)),
        "sites": {
            name: to_json_value(_compare_site(history, _resolve_names(scenario, history.room_days), cases[name]))
            for name, history in histories.items()
        },
    }


def _match_names(key: str, names: Iterable[str], known: Collection[str], *, is_required: bool = False) -> list[str]:
    """Return the spellings in `known` of `names`. An unknown name is dropped, or is an error if `is_required`."""
    spellings = {normalize_name(name): name for name in known}
    matches = []
    for name in names:
        if match := spellings.get(normalize_name(name)):
            matches.append(match)
        elif is_required:
            suggestions = ", ".join(sorted(filter(None, known), key=build_natural_sort_key)[:_MAX_SUGGESTED_NAMES])
            raise OrcastError(f"the scenario's {key} names {name!r}, which no case has; expected one of {suggestions}")
    return matches


def _resolve_names(scenario: Scenario, room_days: Collection[RoomDay], *, is_required: bool = False) -> Scenario:
    """Return the part of `scenario` that applies to `room_days`, with names spelt as they are there."""
    rooms = {room_day.room for room_day in room_days}
    slots = {(case.room, WEEKDAYS[case.day.weekday()], case.service) for item in room_days for case in item.cases}
    services = {service for _, _, service in slots}
    added_names = [added_room.name for added_room in scenario.added_rooms]
    if duplicates := _match_names("added_rooms", added_names, rooms) or [
        name for name, count in Counter(added_names).items() if count > 1
    ]:
        raise OrcastError(f"the scenario's added_rooms names {duplicates[0]!r}, which already exists")
    closed_rooms = _match_names("closed_rooms", scenario.closed_rooms, rooms, is_required=is_required)

    moved_blocks = []
    open_rooms = {*rooms, *added_names} - set(closed_rooms)
    for block in scenario.moved_blocks:
        matches = [
            *_match_names("moved_blocks", [block.service], services, is_required=is_required),
            *_match_names("moved_blocks", [block.room], rooms, is_required=is_required),
            *_match_names("moved_blocks", [block.to_room or block.room], open_rooms, is_required=is_required),
        ]
        if len(matches) == 3 and (matches[1], block.weekday, matches[0]) in slots:
            moved_blocks.append(
                block.model_copy(update=dict(zip(("service", "room", "to_room"), matches, strict=True)))
            )
        elif is_required:
            raise OrcastError(
                f"the scenario's moved_blocks names {block.service!r} in room {block.room!r} on {block.weekday}, "
                "and the records have no such case"
            )
    volume_increases = {
        match: increase
        for service, increase in scenario.volume_increases.items()
        for match in _match_names("volume_increases", [service], services, is_required=is_required)
    }
    return scenario.model_copy(
        update={"closed_rooms": closed_rooms, "moved_blocks": moved_blocks, "volume_increases": volume_increases}
    )


def _describe_changes(scenario: Scenario) -> Iterator[str]:
    yield from (f"Close {format_room_label(room)}" for room in scenario.closed_rooms)
    yield from (f"Add {format_room_label(added_room.name)}" for added_room in scenario.added_rooms)
    for block in scenario.moved_blocks:
        yield (
            f"Move {block.service}'s {block.weekday.capitalize()} in {format_room_label(block.room)} to "
            f"{(block.to_weekday or block.weekday).capitalize()} in {format_room_label(block.to_room or block.room)}"
        )
    if scenario.shift_ends is not None:
        yield "End shifts at " + (", ".join(f"{end:%H:%M}" for end in scenario.shift_ends) or "no set time")
    if scenario.new_roster:
        yield "Roster " + ", ".join(
            f"{shift.count} from {shift.start:%H:%M} to {shift.end:%H:%M}" for shift in scenario.new_roster
        )
    if scenario.first_cases_on_time:
        yield "Start every first case on time"
    if scenario.turnover_reduction_minutes:
        yield f"Shorten every turnover by {scenario.turnover_reduction_minutes:g} minutes"
    yield from (f"Do {increase:.0%} more {service} cases" for service, increase in scenario.volume_increases.items())


def _compare_site(history: RoomHistory, scenario: Scenario, site_cases: SiteCases) -> dict[str, Any]:
    overtime_cost = history.site.advice.overtime_cost
    simulation = PeriodSimulation(history, scenario)
    actual_rows = _measure_room_days((room_day, False) for room_day in history.room_days)
    baseline_days = list(PeriodSimulation(history, Scenario()).iter_room_days())
    scenario_days = list(simulation.iter_room_days())
    baseline_rows, scenario_rows = _measure_room_days(baseline_days), _measure_room_days(scenario_days)
    for case in simulation.unplaced_cases:
        scenario_rows[case.day, case.room]["unplaced_case_count"] += 1
    rows_by_name = {"actual": actual_rows, "baseline": baseline_rows, "scenario": scenario_rows}
    for rows in rows_by_name.values():
        for row in rows.values():
            row["cost_hours"] = row["idle_hours"] + overtime_cost * row["overtime_hours"]

    days = sorted({day for day, _ in (*baseline_rows, *scenario_rows)})
    rooms = sorted({room for _, room in (*baseline_rows, *scenario_rows)}, key=build_natural_sort_key)
    by_day = {name: _sum_rows(rows, key_index=0) for name, rows in rows_by_name.items()}
    by_room = {name: _sum_rows(rows, key_index=1) for name, rows in rows_by_name.items()}
    # Cases with no room or date cannot be simulated, and are carried unchanged into every total.
    unsimulated_count = len(site_cases.performed) - len(history.cases)
    hour_cost = history.site.capacity.hour_cost
    totals = {}
    for name, rows in rows_by_name.items():
        total: dict[str, Any] = {metric: sum(row[metric] for row in rows.values()) for metric in _METRICS}
        total["case_count"] = round(total["case_count"]) + unsimulated_count
        total["unplaced_case_count"] = round(total["unplaced_case_count"])
        totals[name] = total | {"cost": hour_cost and hour_cost * total["cost_hours"]}
    overtime_errors = [
        abs(baseline_rows[key]["overtime_hours"] - row["overtime_hours"]) * HOUR / MINUTE
        for key, row in actual_rows.items()
    ]
    return {
        "first_day": days[0],
        "last_day": days[-1],
        "day_count": len(days),
        **totals,
        "difference": {
            metric: estimators.estimate_mean(
                [len(days) * (by_day["scenario"][day][metric] - by_day["baseline"][day][metric]) for day in days]
            )
            for metric in _METRICS
        },
        "staffing": _compare_staffing(baseline_days, scenario_days, scenario, history.site, days),
        "baseline_overtime_error_minutes": sum(overtime_errors) / len(overtime_errors),
        "added_case_count": simulation.added_case_count,
        "unsimulated_case_count": unsimulated_count,
        "unplaced_by_service": dict(Counter(case.service for case in simulation.unplaced_cases).most_common()),
        "overtime_cost": overtime_cost,
        "hour_cost": hour_cost,
        "currency": history.site.capacity.currency,
        "rooms": [{"room": room} | {name: by_room[name][room] for name in ("baseline", "scenario")} for room in rooms],
        "days": [{"day": day} | {name: by_day[name][day] for name in ("baseline", "scenario")} for day in days],
    }


def _compare_staffing(
    baseline_days: Iterable[tuple[RoomDay, bool]],
    scenario_days: Iterable[tuple[RoomDay, bool]],
    scenario: Scenario,
    site: Site,
    days: Collection[date],
) -> dict[str, Any] | None:
    """Return the totals and the difference of each staffing metric, or None if `scenario` has no roster."""
    if not scenario.roster:
        return None
    before, after = (
        measure_staffing((case for room_day, _ in room_days for case in room_day.cases), roster, site, days)
        for room_days, roster in (
            (baseline_days, scenario.roster),
            (scenario_days, scenario.new_roster or scenario.roster),
        )
    )
    for row in (*before.values(), *after.values()):
        row["cost_hours"] = row["rostered_hours"] + site.advice.overtime_cost * row["uncovered_hours"]
    return {
        metric: {
            "baseline": sum(row[metric] for row in before.values()),
            "scenario": sum(row[metric] for row in after.values()),
            "difference": estimators.estimate_mean(
                [len(days) * (after[day][metric] - before[day][metric]) for day in days]
            ),
        }
        for metric in (*STAFFING_METRICS, "cost_hours")
    }


def _create_totals() -> Totals:
    return dict.fromkeys(_METRICS, 0.0)


def _measure_room_days(room_days: Iterable[tuple[RoomDay, bool]]) -> dict[tuple[date, str], Totals]:
    """Measure each room-day by the review's definitions. One flagged as staffed is idle even if it has no case."""
    rows: dict[tuple[date, str], Totals] = defaultdict(_create_totals)
    for room_day, is_staffed in room_days:
        row = rows[room_day.day, room_day.room]
        row["case_count"] = len(room_day.cases)
        if room_day.shift_end is None:
            continue
        row["overtime_hours"] = max((room_day.last_room_out_time or 0.0) - room_day.shift_end, 0.0) / HOUR
        if is_staffed or (room_day.cases and room_day.staffed_hours):
            hours = TimeRange(room_day.open_hours.start, min(room_day.shift_end, room_day.open_hours.end))
            busy_seconds = room_day.compute_busy_minutes(hours, include_turnovers=True) * MINUTE
            row["idle_hours"] = (hours.end - hours.start - busy_seconds) / HOUR
    return rows


def _sum_rows(rows: Mapping[tuple[date, str], Totals], key_index: int) -> dict[date | str, Totals]:
    sums: dict[date | str, Totals] = defaultdict(_create_totals)
    for key, row in rows.items():
        for metric, value in row.items():
            sums[key[key_index]][metric] += value
    return sums
