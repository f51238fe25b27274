"""The board's state for one case: its latest update and its forecast history."""

from bisect import bisect_left
from dataclasses import dataclass, field
from datetime import datetime
from operator import attrgetter
from typing import NamedTuple

from pydantic import Field

from orcast.board.accuracy import CaseScore
from orcast.common.time import HOUR, MINUTE, to_utc_datetime
from orcast.schemas.base import Instant
from orcast.schemas.forecasts import MEDIAN_INDEX, P10_INDEX, P90_INDEX, CaseState, CaseUpdate, EntryEffect, Message


class StoredStep(NamedTuple):
    """A compact `ForecastStep`, with times in seconds since the epoch."""

    as_of: float
    low: float
    end: float
    high: float
    entries: tuple[str, ...]
    entry_effects: tuple[EntryEffect, ...]


class RoomEstimate(NamedTuple):
    """A room's own estimate of a case's end, in seconds since the epoch. `end` is None for a withdrawal."""

    entered_at: float
    end: float | None


class ForecastStep(Message):
    """The expected end and its 80% interval, as forecast in one minute."""

    as_of: Instant
    low: Instant
    expected_end: Instant
    high: Instant
    moved_minutes: float = Field(description="How much later the expected end is than in the step before")
    entries: list[str] = Field(description="Events and drugs documented since the step before")
    entry_effects: list[EntryEffect] = Field(description="The effect of each, if this minute was forecast live")


class CaseHistory(Message):
    """All the forecasts for one case, oldest first."""

    case_id: str
    state: CaseState
    ended_at: Instant | None
    steps: list[ForecastStep]
    ignored: list[str] = Field(description="Names in its record that the model ignores")


@dataclass(slots=True)
class TrackedCase:
    """A case's newest update, and one step for each of its forecasts, sorted by time."""

    update: CaseUpdate
    steps: list[StoredStep] = field(default_factory=list)
    ignored_names: set[str] = field(default_factory=set)
    estimate: RoomEstimate | None = None

    def apply_update(self, update: CaseUpdate) -> None:
        """Apply `update`, which can be a duplicate, arrive out of order, or revise an earlier minute."""
        wins_tie = _get_recency_key(update) == _get_recency_key(self.update) and update.state != "waiting"
        if _get_recency_key(update) > _get_recency_key(self.update) or wins_tie:
            self.update = update
            self._drop_invalid_steps(update)
        self.ignored_names.update(update.ignored)
        if update.room_estimate_at:
            estimated_end = update.room_estimate_end
            self.record_estimate(
                update.room_estimate_at.timestamp(), estimated_end.timestamp() if estimated_end else None
            )
        if update.state == "running" and update.quantiles:
            as_of = update.as_of.timestamp()
            low, end, high = (
                as_of + update.quantiles[index] * MINUTE for index in (P10_INDEX, MEDIAN_INDEX, P90_INDEX)
            )
            self._upsert_step(StoredStep(as_of, low, end, high, tuple(update.entries), tuple(update.entry_effects)))

    def _drop_invalid_steps(self, latest: CaseUpdate) -> None:
        """Drop the steps dated after `latest`, and those of an earlier case with the same id."""
        while self.steps and self.steps[-1].as_of > latest.as_of.timestamp():
            self.steps.pop()
        if latest.started_at and self.steps and self.steps[0].as_of < latest.started_at.timestamp() - HOUR:
            start_time = latest.started_at.timestamp()
            self.steps = [step for step in self.steps if step.as_of >= start_time]

    def _upsert_step(self, step: StoredStep) -> None:
        index = bisect_left(self.steps, step.as_of, key=attrgetter("as_of"))
        if index < len(self.steps) and self.steps[index].as_of == step.as_of:
            self.steps[index] = step
        else:
            self.steps.insert(index, step)

    def record_estimate(self, entered_at: float, end: float | None) -> None:
        """Store the estimate, unless a later one is already stored."""
        if self.estimate is None or entered_at > self.estimate.entered_at:
            self.estimate = RoomEstimate(entered_at, end)

    def compute_score(self) -> CaseScore | None:
        """Score the forecasts made before the actual stop. Return None if there is no stop or no such forecast."""
        if self.update.state != "finished" or self.update.ended_at is None:
            return None
        stop_time = self.update.ended_at.timestamp()
        steps = [step for step in self.steps if step.as_of < stop_time]
        if not steps:
            return None
        return CaseScore(
            forecast_count=len(steps),
            error_minutes=sum(abs(step.end - stop_time) for step in steps) / MINUTE,
            covered_count=sum(step.low <= stop_time <= step.high for step in steps),
            late_count=sum(stop_time > step.end for step in steps),
        )

    def build_history(self, *, include_names: bool = True) -> CaseHistory:
        """Return every forecast, with the names of the charted events and drugs if `include_names`."""
        # The first step is compared with itself, so its change is zero.
        previous_steps = self.steps[:1] + self.steps[:-1]
        steps = [
            ForecastStep(
                as_of=to_utc_datetime(step.as_of),
                low=to_utc_datetime(round(step.low)),
                expected_end=to_utc_datetime(round(step.end)),
                high=to_utc_datetime(round(step.high)),
                moved_minutes=round((step.end - previous_step.end) / MINUTE, 1),
                entries=list(step.entries) if include_names else [],
                entry_effects=list(step.entry_effects) if include_names else [],
            )
            for previous_step, step in zip(previous_steps, self.steps, strict=True)
        ]
        update = self.update
        return CaseHistory(
            case_id=update.case_id,
            state=update.state,
            ended_at=update.ended_at,
            steps=steps,
            ignored=sorted(self.ignored_names) if include_names else [],
        )


def _get_recency_key(update: CaseUpdate) -> tuple[datetime, datetime]:
    return update.issued_at or update.as_of, update.as_of
