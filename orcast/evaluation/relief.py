"""What the relief advice would have cost on past days, beside relieving at each shift end.

A day's cost is its overtime plus a fixed cost for each handoff. A person's overtime runs from their shift end to their
last minute in a case. A handoff is a change of provider during a case; a change between cases is free.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from orcast.charts.chart import END_OF_TIME, Chart
from orcast.charts.history import History, PastCase
from orcast.common.errors import OrcastError
from orcast.common.time import HOUR, MINUTE, to_utc_datetime
from orcast.config.sites import Site
from orcast.engine.rooms.case_status import CaseStatus
from orcast.models.model import Model
from orcast.models.rooms.room_model import RoomModel
from orcast.optimization.staff.matching import INFEASIBLE, MatchingProblem, solve_matching
from orcast.optimization.staff.providers import Provider, group_shifts
from orcast.schemas.forecasts import MEDIAN_INDEX, QUANTILE_LEVELS
from orcast.schemas.staff import Assignment, Roster
from orcast.simulator.replay import replay_cases
from orcast.simulator.site_replay import SiteReplay, StaffReplay

HANDOFF_COSTS_MINUTES = (10.0, 30.0, 60.0)
_TICK_MINUTES = 5
# On booked lengths, a case that has outlasted its booking is expected to end within this time.
_OVERDUE_MINUTES = 5.0
# The baseline's costs, which only rank its rules. As in the advice, a person has left two hours after their shift.
_KEEP_COST, _OVERTIME_COST, _RECALL_COST, _UNCOVERED_COST = -1e4, 1e4, 1e5, 1e6
_RECALL_SECONDS = 2 * HOUR

ShiftsById = Mapping[str, Sequence[Provider]]


@dataclass(slots=True)
class ReliefScore:
    """The totals of one policy."""

    overtime_minutes: float = 0.0
    handoff_count: int = 0
    uncovered_minutes: float = 0.0


def score_assignments(
    cases: Iterable[PastCase], assignments: Iterable[Assignment], shifts_by_id: ShiftsById
) -> ReliefScore:
    """Score one site's `assignments` on the actual times of its `cases`. A supervisor's overtime counts too."""
    assignments_by_room = defaultdict(list)
    for assignment in sorted(assignments, key=lambda assignment: assignment.start):
        end = assignment.end.timestamp() if assignment.end else END_OF_TIME
        assignments_by_room[assignment.room].append((assignment.start.timestamp(), end, assignment))
    score = ReliefScore()
    overtime_by_shift: dict[tuple[str, float], float] = defaultdict(float)
    for case in cases:
        staff_ids = []
        uncovered_seconds = case.stop - case.start
        for start, end, assignment in assignments_by_room[case.booking.room or ""]:
            start, end = max(start, case.start), min(end, case.stop)
            if start >= end:
                continue
            uncovered_seconds -= end - start
            staff_ids.append(assignment.staff_id)
            for staff_id in filter(None, (assignment.staff_id, assignment.supervisor_id)):
                shifts = shifts_by_id[staff_id]
                shift = shifts[max(bisect_right(shifts, start, key=lambda shift: shift.start) - 1, 0)]
                key = staff_id, shift.end
                overtime_by_shift[key] = max(overtime_by_shift[key], (end - shift.end) / MINUTE)
        score.handoff_count += sum(first != second for first, second in pairwise(staff_ids))
        score.uncovered_minutes += uncovered_seconds / MINUTE
    score.overtime_minutes = sum(overtime_by_shift.values())
    return score


def relieve_at_shift_ends(cases: Sequence[PastCase], shifts_by_id: ShiftsById) -> list[Assignment]:
    """Return the baseline's assignments for one site and day.

    The latest shifts start in the rooms booked to end latest. Everybody keeps their room until their shift ends, and is
    then relieved as soon as somebody is free, longest booked case first. People on call are not called.
    """
    cases_by_room: dict[str, list[PastCase]] = defaultdict(list)
    for case in sorted(cases, key=lambda case: case.start):
        cases_by_room[case.booking.room or ""].append(case)
    first_start, last_stop = min(case.start for case in cases), max(case.stop for case in cases)
    shifts = [
        shift
        for shifts in shifts_by_id.values()
        for shift in shifts
        if shift.absence is None and shift.start < last_stop and shift.end > first_start - _RECALL_SECONDS
    ]
    times = {time for case in cases for time in (case.start, case.stop)}
    times |= {time for shift in shifts for time in (shift.start, shift.end) if first_start < time < last_stop}
    assignments = []
    holders: dict[str, tuple[str, str | None]] = {}
    for start, end in pairwise(sorted(times)):
        open_rooms = {
            room: remaining
            for room, room_cases in cases_by_room.items()
            if room_cases[0].start <= start and (remaining := [case for case in room_cases if case.stop > start])
        }
        present = list({shift.staff_id: shift for shift in shifts if shift.start <= start}.values())
        holders = _assign_by_shift_end(open_rooms, present, holders, start)
        period = {"site": cases[0].booking.site, "start": to_utc_datetime(start), "end": to_utc_datetime(end)}
        assignments += [
            Assignment.model_validate({"room": room, "staff_id": staff_id, "supervisor_id": supervisor_id, **period})
            for room, (staff_id, supervisor_id) in holders.items()
        ]
    return assignments


def _assign_by_shift_end(
    rooms: Mapping[str, Sequence[PastCase]],
    providers: Sequence[Provider],
    holders: Mapping[str, tuple[str, str | None]],
    now: float,
) -> dict[str, tuple[str, str | None]]:
    """Return each room's provider and supervisor, given its remaining cases and its current `holders`."""
    rooms_by_holder = {staff_id: room for room, (staff_id, _) in holders.items() if room in rooms}
    hours_left = np.array([(provider.end - now) / HOUR for provider in providers])
    idle_costs = np.where(hours_left > 0, 0.0, np.where(-hours_left * HOUR < _RECALL_SECONDS, _RECALL_COST, INFEASIBLE))
    costs = np.empty((len(providers), len(rooms)))
    for column, (room, cases) in enumerate(rooms.items()):
        booked_minutes = [case.booking.scheduled_minutes or 0.0 for case in cases]
        is_running = cases[0].start <= now
        case_minutes = max(booked_minutes[0] - (now - cases[0].start) / MINUTE, 1.0) if is_running else 0.0
        costs[:, column] = np.where(hours_left > 0, -hours_left * (sum(booked_minutes) / 60 + 1), idle_costs)
        for row, provider in enumerate(providers):
            held_room = rooms_by_holder.get(provider.staff_id)
            if not provider.can_cover(cases[0].booking.service) or held_room not in (None, room):
                costs[row, column] = INFEASIBLE
            elif held_room:
                costs[row, column] = _KEEP_COST if provider.end > now else _OVERTIME_COST + case_minutes
    supervisor_ids = {supervisor_id for _, supervisor_id in holders.values()}
    supervision_costs = [
        min(idle_cost, _OVERTIME_COST if provider.staff_id in supervisor_ids else INFEASIBLE)
        if provider.can_supervise
        else INFEASIBLE
        for provider, idle_cost in zip(providers, idle_costs.tolist(), strict=True)
    ]
    services = [cases[0].booking.service for cases in rooms.values()]
    uncovered_costs = np.full(len(rooms), _UNCOVERED_COST)
    matching = solve_matching(
        MatchingProblem(providers, costs, uncovered_costs, np.array(supervision_costs), services, {})
    )
    staff_ids = {column: providers[row].staff_id for column, row in matching.providers.items()}
    supervisors = {column: providers[row].staff_id for column, row in matching.supervisors.items()}
    return {
        room: (staff_ids[column], supervisors.get(column)) for column, room in enumerate(rooms) if column in staff_ids
    }


def _replace_with_booked_length(case: CaseStatus, usual_minutes: dict[str, float]) -> CaseStatus:
    """Return `case` with its booked length as its forecast. One with no booked length keeps its first median."""
    if not case.quantiles:
        return case
    elapsed_minutes = (case.as_of - case.effective_start) / MINUTE if case.state == "running" else 0.0
    total_minutes = case.booked_minutes or usual_minutes.setdefault(
        case.case_id, elapsed_minutes + case.quantiles[MEDIAN_INDEX]
    )
    return replace(case, quantiles=(max(total_minutes - elapsed_minutes, _OVERDUE_MINUTES),) * len(QUANTILE_LEVELS))


def follow_advice(
    name: str, site: Site, room_model: RoomModel, rosters: list[Roster], statuses: Sequence[CaseStatus]
) -> list[Assignment]:
    """Return the assignments from following the advice at one site, given its case updates in time order."""
    site_replay = SiteReplay({name: site}, room_model, StaffReplay(rosters, True), every_minutes=_TICK_MINUTES)
    assignments = []
    for hour, group in groupby(statuses, lambda case: -(-case.as_of // HOUR)):
        assignments += site_replay.process_cases(((name, case) for case in group), hour * HOUR).assignments
    return assignments + site_replay.finish_at(statuses[-1].as_of + HOUR).assignments


def build_relief_section(
    charts: Collection[Chart],
    model: Model,
    sites: Mapping[str, Site],
    rosters: list[Roster],
    max_day_count: int,
    handoff_costs: Collection[float] = HANDOFF_COSTS_MINUTES,
) -> dict[str, Any]:
    """Return the report's `relief` section: each policy's means per day, at each cost of a handoff.

    Args:
        charts: The past cases.
        model: The model whose forecasts the advice uses.
        sites: Site settings, by name. A site's own `handoff_cost_minutes` is added to `handoff_costs`.
        rosters: The rosters of the cases' days.
        max_day_count: How many of each site's latest days to use. Days on which the model was trained are used only
            if there are no others.
        handoff_costs: The costs of a handoff to compare, in minutes.

    Raises:
        OrcastError: No day has both a roster and a finished case in a room.
    """
    history = History.from_charts(charts, model.span)
    site_names = sorted({roster.site for roster in rosters})
    costs = sorted({*handoff_costs, *(sites[name].staffing.handoff_cost_minutes for name in site_names)})
    scores: dict[tuple[float, str], list[ReliefScore]] = defaultdict(list)
    day_count = case_count = 0
    is_in_sample = False
    for name in site_names:
        site, site_rosters = sites[name], [roster for roster in rosters if roster.site == name]
        days = _select_days(history, model, name, site, site_rosters, max_day_count)
        cases = [case for day_cases in days.values() for case in day_cases]
        if not cases:
            continue
        day_count, case_count = day_count + len(days), case_count + len(cases)
        is_in_sample |= any(map(model.is_trained_on, cases))
        shifts_by_id = group_shifts(site_rosters, site.staffing)
        baseline = [assignment for day in days.values() for assignment in relieve_at_shift_ends(day, shifts_by_id)]
        baseline_score = score_assignments(cases, baseline, shifts_by_id)
        statuses = _replay_statuses(history, cases, model, name, site, days.keys())
        usual_minutes: dict[str, float] = {}
        inputs = {
            "model": (model.habits, statuses),
            "booked": (
                RoomModel(default_site=model.habits.get_site_parameters(name)),
                [_replace_with_booked_length(case, usual_minutes) for case in statuses],
            ),
        }
        for cost in costs:
            scores[cost, "shift_end"].append(baseline_score)
            staffing = site.staffing.model_copy(update={"handoff_cost_minutes": cost})
            for policy, (room_model, policy_statuses) in inputs.items():
                assignments = follow_advice(
                    name, site.model_copy(update={"staffing": staffing}), room_model, site_rosters, policy_statuses
                )
                scores[cost, policy].append(score_assignments(cases, assignments, shifts_by_id))
    if not day_count:
        raise OrcastError("no day has both a shift on the roster and a finished case with a room")
    return {
        "day_count": day_count,
        "case_count": case_count,
        "in_sample": is_in_sample,
        "handoff_cost_minutes": sites[site_names[0]].staffing.handoff_cost_minutes,
        "comparisons": [
            {
                "handoff_cost_minutes": cost,
                "policies": {
                    policy: _summarize_scores(scores[cost, policy], cost, day_count)
                    for policy in ("shift_end", "booked", "model")
                },
            }
            for cost in costs
        ],
    }


def _select_days(
    history: History, model: Model, name: str, site: Site, rosters: Iterable[Roster], max_day_count: int
) -> dict[date, list[PastCase]]:
    roster_days = {roster.day for roster in rosters}
    days: dict[date, list[PastCase]] = defaultdict(list)
    for case in history.cases:
        day = site.get_working_day(case.start)
        if case.booking.site == name and case.booking.room and day.isoformat() in roster_days:
            days[day].append(case)
    held_out_days = [day for day, cases in days.items() if not any(map(model.is_trained_on, cases))]
    return {day: days[day] for day in sorted(held_out_days or days, reverse=True)[:max_day_count]}


def _replay_statuses(
    history: History, cases: Sequence[PastCase], model: Model, name: str, site: Site, days: Collection[date]
) -> list[CaseStatus]:
    """Replay `cases`, and those that were booked on `days` but not done. Who really gave them is withheld."""
    charts = [case.chart for case in cases] + [
        chart
        for chart in history.unstarted_charts
        if (booking := chart.get_booking(END_OF_TIME))
        and booking.scheduled_start
        and site.get_working_day(booking.scheduled_start.timestamp()) in days
    ]
    until = max(chart.last_documented_time for chart in charts)
    return [
        replace(CaseStatus.from_update(update, site), anaesthetist=None)
        for batch in replay_cases(charts, model, {name: site}, every_minutes=_TICK_MINUTES, until=until)
        for update in batch.updates
        if update.site == name
    ]


def _summarize_scores(scores: Sequence[ReliefScore], handoff_cost: float, day_count: int) -> dict[str, float]:
    overtime_minutes = sum(score.overtime_minutes for score in scores) / day_count
    handoff_count = sum(score.handoff_count for score in scores) / day_count
    return {
        "overtime_minutes": round(overtime_minutes, 2),
        "handoff_count": round(handoff_count, 3),
        "uncovered_minutes": round(sum(score.uncovered_minutes for score in scores) / day_count, 2),
        "cost_minutes": round(overtime_minutes + handoff_cost * handoff_count, 2),
    }


def format_relief_summary(section: Mapping[str, Any]) -> str:
    """Return the verdict's sentence on `section`, at the site's own cost of a handoff."""
    comparison = next(
        row for row in section["comparisons"] if row["handoff_cost_minutes"] == section["handoff_cost_minutes"]
    )
    advice, baseline = (comparison["policies"][policy] for policy in ("model", "shift_end"))
    return (
        f"Following the relief advice would have given {advice['overtime_minutes']:.0f} minutes of overtime and "
        f"{advice['handoff_count']:.1f} handoffs a day. Relieving at each shift end would have given "
        f"{baseline['overtime_minutes']:.0f} and {baseline['handoff_count']:.1f}."
    )
