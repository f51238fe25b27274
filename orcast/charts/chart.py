"""The versioned record store of one case.

A chart depends only on the set of records added to it, not on their order or on duplicates. All times are seconds since
the epoch.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from itertools import chain
from operator import attrgetter

from orcast.charts.entries import ChartEntry as ChartEntry
from orcast.charts.entries import normalize_name as normalize_name
from orcast.charts.vitals_frames import VitalsFrames, ceil_to_minute
from orcast.common import limits
from orcast.common.errors import OrcastError
from orcast.common.time import MINUTE
from orcast.schemas.records import OPENING_MILESTONES, ROOM_ESTIMATE, CaseRecord, Record

# A time after every record, at which all corrections apply. It is finite because no entry is valid at infinity.
END_OF_TIME = 1e18
# The allowed clock skew between senders. An occurred time further ahead of its documentation time is invalid.
CLOCK_TOLERANCE_SECONDS = 5 * MINUTE

_PRECEDENCE_KEY = attrgetter("precedence")
_DOCUMENTED_TIME_KEY = attrgetter("documented_time")


class Chart:
    """The records of one case, with their version history.

    A query at `timestamp` sees the records that were documented, and not yet superseded, at that time. Records that
    share an id are versions of each other. An unchanged repeat is not a version, unless a different one precedes it.

    Attributes:
        case_id: The id of the case.
        vitals_frames: The vitals records that have no id.
        last_documented_time: The latest documentation time of any record.
        revision_times: The times at which an entry was corrected or retracted.
        state_version: A counter that increases with each booking, milestone or correction.
        dose_units: The first documentation time of each (drug, action, unit).
        rejection_counts: The number of records that a tolerant reader skipped, by cause.
    """

    __slots__ = (
        "_entries",
        "_first_time_by_name",
        "_repeats_by_identity",
        "_state_entries",
        "_times_by_kind",
        "_versions_by_identity",
        "case_id",
        "dose_units",
        "last_documented_time",
        "rejection_counts",
        "revision_times",
        "state_version",
        "vitals_frames",
    )

    def __init__(self, case_id: str) -> None:
        self.case_id = case_id
        self.vitals_frames = VitalsFrames()
        self.last_documented_time = -math.inf
        self.revision_times: set[float] = set()
        self.state_version = 0
        self._entries: list[ChartEntry] = []
        self._state_entries: list[ChartEntry] = []  # the entries that are bookings or milestones
        self._versions_by_identity: dict[str, list[ChartEntry]] = {}
        # Repeats are kept because a late version between two of them makes the second a version.
        self._repeats_by_identity: dict[str, list[ChartEntry]] = {}
        self.rejection_counts: dict[str, int] = {}
        self._times_by_kind: dict[str, list[float]] = {}
        self.dose_units: dict[tuple[str, str, str], float] = {}
        self._first_time_by_name: dict[tuple[str, str], float] = {}

    def add_record(self, record: Record) -> str | None:
        """Add `record` to the chart.

        Returns:
            A storage key for the record, or None if the chart is unchanged. The last record stored under each key
            suffices to rebuild the chart.

        Raises:
            OrcastError: The case exceeds a size limit, or `record` retracts vitals without an id.
        """
        if record.kind == "vitals" and record.id is None:
            if record.retracted:
                raise OrcastError("id: required when a vitals record has retracted=true")
            documented_time = record.documented_at.timestamp()
            key = self.vitals_frames.add_frame(documented_time, record.occurred_at.timestamp(), record.values)
        else:
            entry = ChartEntry.from_record(record)
            documented_time = entry.documented_time
            key = self._insert_entry(_build_identity(record, entry.digest), entry)
        if documented_time > self.last_documented_time:
            self.last_documented_time = documented_time
        return key

    @contextmanager
    def count_rejection(self) -> Iterator[None]:
        """Suppress an `OrcastError` from adding a record, and count it in `rejection_counts`."""
        try:
            yield
        except OrcastError as error:
            self.rejection_counts[str(error)] = self.rejection_counts.get(str(error), 0) + 1

    def merge_chart(self, other: "Chart") -> None:
        """Add all records of `other`, a chart of the same case. Those that exceed a limit are counted and skipped."""
        for cause, count in other.rejection_counts.items():
            self.rejection_counts[cause] = self.rejection_counts.get(cause, 0) + count
        for identity, entry in other._iter_entries():
            with self.count_rejection():
                self._insert_entry(identity, copy(entry))
        for names, minutes, rows in other.vitals_frames.iter_frames(-math.inf, math.inf):
            with self.count_rejection():
                for minute, (occurred_time, *values) in zip(minutes.tolist(), rows.tolist(), strict=True):
                    self.vitals_frames.add_frame(minute, occurred_time, dict(zip(names, values, strict=True)))
        self.last_documented_time = max(self.last_documented_time, other.last_documented_time)

    def copy_entries(self, other: "Chart", predicate: Callable[[list[ChartEntry]], bool] = bool) -> None:
        """Copy each record of `other` whose list of versions satisfies `predicate`. Vitals frames are not copied."""
        for identity, entry in other._iter_entries(predicate):
            self._insert_entry(identity, copy(entry))

    def filter_entries(self, predicate: Callable[[ChartEntry], bool], frames_after: float = -math.inf) -> "Chart":
        """Return a new chart with the entries that satisfy `predicate` and the frames later than `frames_after`."""
        filtered_chart = Chart(self.case_id)
        for identity, entry in self._iter_entries():
            if predicate(entry):
                filtered_chart._insert_entry(identity, copy(entry))
        filtered_chart.vitals_frames = self.vitals_frames.copy_between(frames_after, math.inf)
        filtered_chart.last_documented_time = self.last_documented_time
        return filtered_chart

    def copy_until(self, timestamp: float) -> "Chart":
        """Return a new chart with only what had been documented by `timestamp`."""
        earlier_chart = self.filter_entries(lambda entry: entry.documented_time <= timestamp, frames_after=math.inf)
        earlier_chart.vitals_frames = self.vitals_frames.copy_between(-math.inf, timestamp)
        entry_times = [entry.documented_time for _, entry in earlier_chart._iter_entries()]
        earlier_chart.last_documented_time = max([self.vitals_frames.get_last_minute(timestamp), *entry_times])
        return earlier_chart

    def _iter_entries(self, predicate: Callable[[list[ChartEntry]], bool] = bool) -> Iterator[tuple[str, ChartEntry]]:
        """Yield (identity, entry) for the versions and repeats of each record whose versions satisfy `predicate`."""
        for identity, versions in self._versions_by_identity.items():
            if predicate(versions):
                for entry in chain(versions, self._repeats_by_identity.get(identity, ())):
                    yield identity, entry

    def _insert_entry(self, identity: str, entry: ChartEntry) -> str | None:
        versions = self._versions_by_identity.get(identity, [])
        repeats = self._repeats_by_identity.get(identity, [])
        if versions and (_contains_entry(versions, entry) or _contains_entry(repeats, entry)):
            return None
        # Any booking overrides the one before it, so bookings form one sequence whatever their identities.
        sequence = [other for other in self._state_entries if other.booking] if entry.booking else versions
        index = bisect_left(sequence, entry.precedence, key=_PRECEDENCE_KEY)
        previous = sequence[index - 1] if index else None
        following = sequence[index] if index < len(sequence) else None
        if previous and _is_repeat(entry, previous):
            if len(repeats) >= limits.MAX_ENTRIES_PER_CASE:
                return None
            self._add_repeat(identity, entry)
        else:
            self._check_limits(len(versions), entry.is_milestone or entry.kind == "case")
            self._add_version(identity, entry)
            is_promoted = previous is not None and self._promote_repeat(identity, previous, entry, following)
            if following and not is_promoted and _is_repeat(following, entry):
                self._demote_version(identity, following)
            if following:
                self._recompute_revision_times()
        if entry.name != ROOM_ESTIMATE:
            insort(self._times_by_kind.setdefault(entry.kind, []), entry.documented_time)
        return f"{identity}@{entry.documented_time!r}:{entry.is_retracted:d}:{entry.digest}"

    def _add_repeat(self, identity: str, entry: ChartEntry) -> None:
        insort(self._repeats_by_identity.setdefault(identity, []), entry, key=_PRECEDENCE_KEY)

    def _add_version(self, identity: str, entry: ChartEntry) -> None:
        versions = self._versions_by_identity.setdefault(identity, [])
        insort(versions, entry, key=_PRECEDENCE_KEY)
        insort(self._entries, entry, key=_PRECEDENCE_KEY)
        if entry.is_milestone or entry.kind == "case":
            insort(self._state_entries, entry, key=_PRECEDENCE_KEY)
            self.state_version += 1
        elif len(versions) > 1:
            self.state_version += 1
        self._update_validity_intervals(versions)
        if not entry.is_retracted and not entry.booking:
            self._index_names(entry)

    def _promote_repeat(
        self, identity: str, previous: ChartEntry, entry: ChartEntry, following: ChartEntry | None
    ) -> bool:
        """Make a version of the first repeat of `previous` between `entry` and `following`, if there is one."""
        if previous.booking:
            identity = _build_identity(previous.booking, previous.digest)
        repeats = self._repeats_by_identity.get(identity, [])
        index = bisect_right(repeats, entry.precedence, key=_PRECEDENCE_KEY)
        if index == len(repeats) or (following and repeats[index].precedence > following.precedence):
            return False
        self._add_version(identity, repeats.pop(index))
        return True

    def _demote_version(self, identity: str, entry: ChartEntry) -> None:
        """Make a repeat of the version `entry`, an earlier copy of which has arrived."""
        for entries in (self._versions_by_identity[identity], self._entries, self._state_entries):
            if entry in entries:
                entries.remove(entry)
        self._add_repeat(identity, entry)
        self._update_validity_intervals(self._versions_by_identity[identity])

    def _recompute_revision_times(self) -> None:
        """Rebuild `revision_times`, in which a version that arrived out of order can leave obsolete times."""
        self.revision_times = set()
        for versions in self._versions_by_identity.values():
            if len(versions) > 1:
                self._update_validity_intervals(versions)

    def _check_limits(self, version_count: int, is_state_entry: bool) -> None:
        _check_limit("entries", len(self._entries), limits.MAX_ENTRIES_PER_CASE)
        _check_limit("versions of this record", version_count, limits.MAX_VERSIONS_PER_RECORD)
        if is_state_entry:
            max_count = limits.MAX_MILESTONES_AND_BOOKINGS_PER_CASE
            _check_limit("milestones and bookings", len(self._state_entries), max_count)

    def _index_names(self, entry: ChartEntry) -> None:
        names = [entry.name] if entry.values is None else map(normalize_name, entry.values)
        for name in names:
            key = (entry.kind, name)
            self._first_time_by_name[key] = min(entry.documented_time, self._first_time_by_name.get(key, math.inf))
        if entry.unit and entry.amount is not None:
            dose_key = (entry.name, entry.action, entry.unit)
            self.dose_units[dose_key] = min(entry.documented_time, self.dose_units.get(dose_key, math.inf))

    def _update_validity_intervals(self, versions: list[ChartEntry]) -> None:
        """End each version's validity at the next version. Retractions are never valid."""
        current: ChartEntry | None = None
        for version in versions:
            if current:
                current.superseded_time = version.documented_time
                self.revision_times.add(version.documented_time)
            if version.is_retracted:
                version.superseded_time = version.documented_time
                current = None
            else:
                version.superseded_time = math.inf
                current = version

    def get_first_documented_time(self, kind: str, name: str) -> float:
        """Return when an event or drug called `name` was first documented, or infinity."""
        return self._first_time_by_name.get((kind, name), math.inf)

    def get_last_documented_time(self, kind: str, timestamp: float) -> float | None:
        """Return the last documentation time of `kind` up to `timestamp`, or None. Room estimates are excluded."""
        times = self._times_by_kind.get(kind, ())
        count = bisect_right(times, timestamp)
        return times[count - 1] if count else None

    def list_repeat_times(self) -> list[float]:
        """Return the documentation times of unchanged repeats, which only `get_last_documented_time` counts."""
        return [entry.documented_time for repeats in self._repeats_by_identity.values() for entry in repeats]

    def get_last_vitals_time(self, timestamp: float) -> float | None:
        """Return the last whole minute, up to `timestamp`, in which vitals were documented, or None."""
        last_time = self.vitals_frames.get_last_minute(timestamp)
        last_entry_time = self.get_last_documented_time("vitals", timestamp)
        if last_entry_time is not None:
            last_time = max(last_time, ceil_to_minute(last_entry_time))
        return last_time if math.isfinite(last_time) else None

    def get_booking(self, timestamp: float) -> CaseRecord | None:
        """Return the latest booking that is valid at `timestamp`, or None."""
        for entry in reversed(self._state_entries):
            if entry.booking and entry.is_valid_at(timestamp):
                return self._find_early_cancellation(entry.documented_time) or entry.booking
        return None

    def _find_early_cancellation(self, booked_time: float) -> CaseRecord | None:
        """Return a cancellation that precedes every booking, and `booked_time` by at most the allowed clock skew.

        It has no earlier booking to cancel, so the booking at `booked_time` came from a sender whose clock is ahead.
        """
        for entry in self._state_entries:
            if entry.booking:
                is_within_skew = booked_time - entry.documented_time <= CLOCK_TOLERANCE_SECONDS
                is_cancellation = entry.booking.cancelled and entry.is_valid_at(entry.documented_time)
                return entry.booking if is_cancellation and is_within_skew else None
        return None

    def get_milestones(self, timestamp: float) -> dict[str, ChartEntry]:
        """Return the milestones valid at `timestamp`. Among repeats, the earliest start and latest stop are used."""
        milestones: dict[str, ChartEntry] = {}
        for entry in self._state_entries:
            if entry.booking is None and entry.is_valid_at(timestamp):
                selected = milestones.setdefault(entry.name, entry)
                if _has_priority(entry, selected):
                    milestones[entry.name] = entry
        return milestones

    def get_state_entries(self) -> list[ChartEntry]:
        """Return every version of the bookings and milestones, in documentation order."""
        return self._state_entries

    def get_documented_entries(self, after: float, until: float) -> list[ChartEntry]:
        """Return every entry documented in (`after`, `until`], including superseded ones."""
        start_index = bisect_right(self._entries, after, key=_DOCUMENTED_TIME_KEY)
        end_index = bisect_right(self._entries, until, key=_DOCUMENTED_TIME_KEY)
        return self._entries[start_index:end_index]

    def get_valid_entries(self, after: float, until: float, as_of: float | None = None) -> list[ChartEntry]:
        """Return the entries, other than bookings, documented in (`after`, `until`] and valid at `as_of`.

        `as_of` defaults to `until`. Of a repeated milestone, only the entry that `get_milestones` selects is included.
        """
        as_of = until if as_of is None else as_of
        valid_entries = [
            entry
            for entry in self.get_documented_entries(after, until)
            if entry.is_valid_at(as_of) and not entry.booking
        ]
        if not any(entry.is_milestone for entry in valid_entries):
            return valid_entries
        milestones = self.get_milestones(as_of)
        return [entry for entry in valid_entries if not entry.is_milestone or milestones[entry.name] is entry]

    def get_first_times_by_name(self) -> dict[tuple[str, str], float]:
        """Return the first documentation time of each (kind, name) of event, drug and signal."""
        first_times = dict(self._first_time_by_name)
        for signals, minute in self.vitals_frames.get_first_minutes().items():
            for signal in signals:
                key = "vitals", normalize_name(signal)
                first_times[key] = min(minute, first_times.get(key, minute))
        return first_times


def _check_limit(item_name: str, count: int, limit: int) -> None:
    if count >= limit:
        raise OrcastError(f"the case already has {limit:,} {item_name}")


def _build_identity(record: Record, digest: str) -> str:
    return f"{record.kind}#{record.id}" if record.id else f"{record.kind}={digest}"


def _contains_entry(entries: list[ChartEntry], entry: ChartEntry) -> bool:
    index = bisect_left(entries, entry.precedence, key=_PRECEDENCE_KEY)
    return index < len(entries) and entries[index].precedence == entry.precedence


def _is_repeat(entry: ChartEntry, previous: ChartEntry) -> bool:
    """Return whether `entry` is an unchanged copy of `previous`, which precedes it in the same sequence."""
    has_same_id = entry.booking is None or previous.booking is None or entry.booking.id == previous.booking.id
    return has_same_id and (entry.digest, entry.is_retracted) == (previous.digest, previous.is_retracted)


def _has_priority(milestone: ChartEntry, selected: ChartEntry) -> bool:
    if milestone.name in OPENING_MILESTONES:
        return milestone.occurred_time < selected.occurred_time
    return milestone.occurred_time > selected.occurred_time


def build_charts(records: Iterable[Record], *, skip_rejected: bool = False) -> dict[str, Chart]:
    """Group `records` into charts, keyed by case id in order of first appearance.

    With `skip_rejected`, a record that a chart rejects is counted in its `rejection_counts`, so a chart can be empty.

    Raises:
        OrcastError: A chart rejects a record. The message includes the case id.
    """
    charts: dict[str, Chart] = {}
    for record in records:
        chart = charts.get(record.case_id)
        if chart is None:
            chart = charts[record.case_id] = Chart(record.case_id)
        try:
            chart.add_record(record)
        except OrcastError as error:
            if not skip_rejected:
                raise OrcastError(f"case {record.case_id}: {error}") from None
            with chart.count_rejection():
                raise
    return charts
