"""The expected cost, in minutes of overtime, of giving a room to a person whose shift ends at a given time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from orcast.common.arrays import FloatArray
from orcast.common.time import MINUTE
from orcast.optimization.staff.timelines import DAY_COUNT, RoomTimeline

# The weights were chosen on validation days. A room's later cases count in part, since its provider can still change.
_LATER_CASE_WEIGHT = 0.25
# The weight of the reliefs that a person on a late shift cannot give while in this case.
_OPPORTUNITY_WEIGHT = 0.3
# The weight of overtime beyond the cost of a handoff, for the chance that nobody is free to take over.
_SCARCITY_WEIGHT = 0.05
# Shift ends this far apart are crossed by different cases.
_FULL_SPACING_MINUTES = 120.0
# The waits after which a person in overtime could be relieved instead of now.
_WAIT_MINUTES = np.array([[5.0], [15.0], [30.0], [60.0], [np.inf]])
# The cost of putting off a relief, as a fraction of a handoff, for the chance that the reliever is then taken.
_DEFERRAL_WEIGHT = 0.2
# Among rooms that are all worth relieving, this ranks the longest first.
_LENGTH_TIEBREAK_WEIGHT = 0.02


@dataclass(frozen=True, slots=True)
class SampledDays:
    """The timelines of several rooms, in minutes from now, with shape (rooms, cases, days).

    Each room is padded with cases of no length at its end, so `ends[:, -1]` is the end of its day.
    """

    starts: FloatArray
    ends: FloatArray

    @classmethod
    def from_timelines(cls, timelines: Sequence[RoomTimeline], timestamp: float) -> Self:
        case_count = max((timeline.minutes.shape[1] for timeline in timelines), default=0) + 1
        minutes = np.empty((2, len(timelines), case_count, DAY_COUNT))
        for index, timeline in enumerate(timelines):
            row_count = timeline.minutes.shape[1]
            minutes[:, index, :row_count] = timeline.minutes
            minutes[:, index, row_count:] = timeline.minutes[1, -1]
        ages = np.array([timestamp - timeline.sampled_at for timeline in timelines]) / MINUTE
        starts, ends = np.maximum(minutes - ages[:, np.newaxis, np.newaxis], 0.0)
        return cls(starts, ends)

    def count_running_rooms(self, minutes: FloatArray) -> FloatArray:
        """Return the number of rooms with a case running, with shape (len(`minutes`), days)."""
        times = minutes[:, np.newaxis, np.newaxis, np.newaxis]
        return np.asarray(((self.starts <= times) & (times < self.ends)).sum(axis=(1, 2)), dtype=np.float64)


def compute_coverage_costs(
    days: SampledDays, shift_ends: FloatArray, committed_ends: FloatArray, handoff_minutes: float
) -> tuple[FloatArray, FloatArray]:
    """Return the costs of taking each room's first case, each with shape (shift ends, rooms).

    Args:
        days: The rooms' sampled days.
        shift_ends: The distinct shift ends, ascending, in minutes from now.
        committed_ends: For each room, the shift end of the person in its running case, or negative infinity.
        handoff_minutes: The cost of a handoff.

    Returns:
        The overtime and handoffs in that case; and the effect on later cases, in this room and in the others.
    """
    thresholds = np.maximum(shift_ends, 0.0)[:, np.newaxis, np.newaxis]
    overtime = np.maximum(days.ends[:, 0] - thresholds, 0.0)
    case_costs = (np.minimum(overtime, handoff_minutes) + _SCARCITY_WEIGHT * overtime).mean(axis=-1)

    # At most one of a room's later cases is running at each shift end.
    later_starts, later_ends = days.starts[:, 1:], days.ends[:, 1:]
    is_crossing = (later_starts <= thresholds[..., np.newaxis]) & (later_ends > thresholds[..., np.newaxis])
    crossing_starts = (is_crossing * later_starts).sum(axis=2)
    crossing_costs = np.clip((is_crossing * later_ends).sum(axis=2) - thresholds, 0.0, handoff_minutes)
    # A person who leaves before one shift end also leaves before every later one.
    later_costs = np.maximum.accumulate(crossing_costs.mean(axis=-1)[::-1])[::-1]

    # blocked_costs[e, r, s] is what room s loses at shift end e if its reliever is still in room r's case.
    unmet_costs = crossing_costs * (committed_ends <= shift_ends[:, np.newaxis])[..., np.newaxis]
    is_blocked = days.ends[np.newaxis, :, np.newaxis, 0] > crossing_starts[:, np.newaxis]
    blocked_costs = (is_blocked * unmet_costs[:, np.newaxis]).mean(axis=-1) * (1 - np.eye(len(committed_ends)))
    worst_losses = blocked_costs.max(axis=-1)
    # A loss applies to every later shift end. It is scaled so that many distinct shift ends do not multiply it.
    spacings = np.minimum(np.diff(shift_ends, append=np.inf) / _FULL_SPACING_MINUTES, 1.0)[:, np.newaxis]
    opportunity_costs = np.cumsum(worst_losses * spacings, axis=0) - worst_losses * spacings
    return case_costs, _LATER_CASE_WEIGHT * later_costs + _OPPORTUNITY_WEIGHT * opportunity_costs


def compute_staying_cost(remaining_minutes: FloatArray, handoff_minutes: float) -> float:
    """Return the cost of not relieving a person in overtime now, if they are relieved after the best further wait.

    Args:
        remaining_minutes: Equally likely values of the time left in the case.
        handoff_minutes: The cost of a handoff.
    """
    costs = np.where(remaining_minutes > _WAIT_MINUTES, _WAIT_MINUTES + handoff_minutes, remaining_minutes)
    return (
        float(costs.mean(axis=1).min() + _LENGTH_TIEBREAK_WEIGHT * remaining_minutes.mean())
        + _DEFERRAL_WEIGHT * handoff_minutes
    )
