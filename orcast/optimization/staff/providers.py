"""The people on duty at one time, from the rosters and the coordinators' entries."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from orcast.common.time import MINUTE
from orcast.config.sites import StaffingSettings
from orcast.optimization.staff.state import Entry
from orcast.schemas.staff import Roster, Shift


@dataclass(frozen=True, slots=True)
class Provider:
    """One person in one shift. Times are seconds since the epoch.

    Attributes:
        shift: The roster's row.
        shift_day: The date of the roster.
        start: The start of the shift, or the arrival time of a person who was called in.
        end: The end of the shift, including any extension.
        services: The services that the person can cover, casefolded. Empty means all.
        can_supervise: Whether the role can supervise.
        supervision_ratio: The most rooms that this person's supervisor can have, or 0 if none is needed.
        absence: Why the person cannot be assigned, if so.
        has_had_break: Whether a break has been entered.
    """

    staff_id: str
    shift: Shift
    shift_day: str
    start: float
    end: float
    services: frozenset[str]
    can_supervise: bool
    supervision_ratio: int
    absence: Literal["on_call", "sick", "left"] | None
    has_had_break: bool = False

    def can_cover(self, service: str | None) -> bool:
        return not self.services or not service or service.casefold() in self.services

    def is_on_shift(self, timestamp: float) -> bool:
        return self.absence is None and self.start <= timestamp < self.end

    @property
    def name(self) -> str:
        return self.shift.name or self.staff_id

    @property
    def call_order(self) -> float:
        """The call order. A person who has none is after everybody who has one."""
        return math.inf if self.shift.call_order is None else self.shift.call_order


def build_providers(shifts: Iterable[Shift], shift_day: str, settings: StaffingSettings) -> list[Provider]:
    """Convert the `shifts` of one date. A role that is unknown or does not cover rooms is omitted."""
    return [
        Provider(
            staff_id=shift.staff_id,
            shift=shift,
            shift_day=shift_day,
            start=shift.start.timestamp(),
            end=shift.end.timestamp(),
            services=frozenset(service.casefold() for service in shift.services),
            can_supervise=role.can_supervise,
            supervision_ratio=role.supervision_ratio or 0,
            absence=None if shift.notice_minutes is None else "on_call",
        )
        for shift in shifts
        if (role := settings.find_role(shift.role)) and role.covers_rooms
    ]


def group_shifts(rosters: Iterable[Roster], settings: StaffingSettings) -> dict[str, list[Provider]]:
    """Return each person's shifts in order of start, with consecutive shifts merged."""
    providers = [provider for roster in rosters for provider in build_providers(roster.shifts, roster.day, settings)]
    shifts_by_id: dict[str, list[Provider]] = defaultdict(list)
    for provider in sorted(providers, key=lambda provider: (provider.staff_id, provider.start, provider.end)):
        shifts = shifts_by_id[provider.staff_id]
        previous = shifts[-1] if shifts else None
        if previous and provider.start <= previous.end and _get_duty(provider) == _get_duty(previous):
            shifts[-1] = replace(previous, end=max(previous.end, provider.end))
        else:
            shifts.append(provider)
    return shifts_by_id


def _get_duty(provider: Provider) -> tuple[object, ...]:
    return provider.absence, provider.services, provider.shift.role, provider.shift_day


def select_providers(
    shifts_by_id: dict[str, list[Provider]],
    entries: Sequence[Entry],
    engaged_ids: Collection[str],
    timestamp: float,
    day_bounds: tuple[float, float],
) -> dict[str, Provider]:
    """Return the shift that applies to each person at `timestamp`, by id.

    Args:
        shifts_by_id: The result of `group_shifts`.
        entries: The entries in effect, oldest first.
        engaged_ids: The people in a room, who stay on a shift that has ended.
        timestamp: The current time.
        day_bounds: The start and end of the working day. Shifts outside it are omitted.
    """
    entries_by_shift = defaultdict(list)
    for entry in entries:
        entries_by_shift[entry.action.staff_id, entry.shift_day].append(entry)
    day_start, day_end = day_bounds
    providers = {}
    for staff_id, shifts in shifts_by_id.items():
        is_engaged = staff_id in engaged_ids
        candidates = [
            _apply_entries(shift, entries_by_shift.get((staff_id, shift.shift_day), ()))
            for shift in shifts
            if shift.start < day_end
        ]
        candidates = [shift for shift in candidates if shift.end > day_start or is_engaged]
        if candidates:
            providers[staff_id] = min(candidates, key=lambda shift: _rank_shift(shift, timestamp, is_engaged))
    return providers


def _rank_shift(shift: Provider, timestamp: float, is_engaged: bool) -> tuple[int, float]:
    """Prefer a shift in progress, then one that the person is overrunning, then the next, then the last."""
    if shift.end <= timestamp:
        return (1 if is_engaged and shift.absence is None else 3), -shift.end
    if shift.start <= timestamp and shift.absence != "on_call":
        return 0, shift.start
    return 2, shift.start


def _apply_entries(provider: Provider, entries: Iterable[Entry]) -> Provider:
    for entry in entries:
        action = entry.action
        if action.action in ("sick", "left"):
            provider = replace(provider, absence="sick" if action.action == "sick" else "left")
        elif action.action == "break_taken":
            provider = replace(provider, has_had_break=True)
        elif action.action == "stay_late" and action.until and provider.absence != "on_call":
            provider = replace(provider, end=action.until.timestamp())
        elif action.action == "call_in" and provider.absence == "on_call":
            arrival_time = entry.entry_time + (provider.shift.notice_minutes or 0.0) * MINUTE
            provider = replace(provider, absence=None, start=max(provider.start, arrival_time))
        elif action.action == "move" and entry.entry_time < provider.end:
            # A person whom the coordinator has seen in a room is present, whatever the roster says.
            provider = replace(provider, absence=None, start=min(provider.start, entry.entry_time))
    return provider


def count_teams(providers: Iterable[Provider]) -> int:
    """Return how many rooms `providers` can cover at once within the supervision ratios, ignoring services."""
    solo_count = supervisor_count = 0
    ratios = []
    for provider in providers:
        if provider.supervision_ratio:
            ratios.append(provider.supervision_ratio)
        elif provider.can_supervise:
            supervisor_count += 1
        else:
            solo_count += 1
    return solo_count + _count_supervisors_rooms(supervisor_count, tuple(sorted(ratios, reverse=True)))


@lru_cache(maxsize=1024)
def _count_supervisors_rooms(supervisor_count: int, descending_ratios: tuple[int, ...]) -> int:
    room_count = 0
    for _ in range(supervisor_count):
        group_size = sum(size <= ratio for size, ratio in enumerate(descending_ratios, 1))
        descending_ratios = descending_ratios[group_size:]
        # A supervisor with nobody to supervise covers a room.
        room_count += max(group_size, 1)
    return room_count
