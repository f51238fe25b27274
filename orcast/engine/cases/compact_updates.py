"""Case updates in a compact form. At most ticks a running case's update has only a new forecast and new vitals."""

from typing import NamedTuple

from orcast.common.time import to_utc_datetime
from orcast.schemas.forecasts import CaseUpdate, Forecast


class TickChanges(NamedTuple):
    """What differs in an update at a tick with no new booking, event or medication."""

    forecast: Forecast
    last_vitals_at: float | None
    vitals_gap_minutes: float | None


class CompactUpdate(NamedTuple):
    """The update of `case_id` at `timestamp`: `update` itself, or an earlier `update` with `changes` applied."""

    timestamp: float
    case_id: str
    update: CaseUpdate
    changes: TickChanges | None = None

    def to_message(self) -> CaseUpdate:
        if self.changes is None:
            return self.update
        forecast, last_vitals_at, vitals_gap_minutes = self.changes
        fields = {
            "as_of": forecast.as_of,
            "quantiles": forecast.remaining_quantiles,
            "overruns": forecast.overruns,
            "last_vitals_at": last_vitals_at and to_utc_datetime(last_vitals_at),
            "vitals_gap_minutes": vitals_gap_minutes,
            "entries": [],
            "entry_effects": [],
        }
        return self.update.model_copy(update=fields)
