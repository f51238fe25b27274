"""A LightGBM baseline that regresses directly on the remaining minutes of a room's day, one booster a quantile.

It needs the `lightgbm` extra. It cannot evaluate a changed schedule, or predict each case's start.
"""

from collections.abc import Mapping, Sequence
from datetime import time

import lightgbm
import numpy as np

from orcast.charts.history import History
from orcast.common.arrays import FloatArray
from orcast.config.sites import Site
from orcast.evaluation.rooms.queries import QUERY_TIMES, RoomQuery, build_room_queries
from orcast.schemas.forecasts import QUANTILE_LEVELS

_TRAINING_TIMES = (
    *(time(clock.hour, minute) for clock in QUERY_TIMES[:-1] for minute in (0, 15, 30, 45)),
    QUERY_TIMES[-1],
)
_MIN_ROOM_DAYS = 20
_MAX_ROWS = 100_000
_TREE_COUNT = 150
_PARAMETERS = {
    "objective": "quantile",
    "num_leaves": 8,
    "learning_rate": 0.05,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}


class LightGbmRoomForecaster:
    """Predicts a room's remaining minutes from its site, its name and its `RoomFeatures`."""

    def __init__(self, examples: Sequence[RoomQuery]) -> None:
        self._site_codes = _build_category_codes([example.room_day.site for example in examples])
        self._room_codes = _build_category_codes([_format_room_key(example) for example in examples])
        remaining_minutes = np.array([example.remaining_minutes for example in examples])
        dataset = lightgbm.Dataset(
            self._build_features(examples), remaining_minutes, categorical_feature=[0, 1], params=_PARAMETERS
        )
        self._boosters = [
            lightgbm.train(_PARAMETERS | {"alpha": level}, dataset, _TREE_COUNT) for level in QUANTILE_LEVELS
        ]

    @classmethod
    def fit(cls, history: History, sites: Mapping[str, Site]) -> "LightGbmRoomForecaster | None":
        """Fit on `history`, or return None if it has fewer than `_MIN_ROOM_DAYS` room-days."""
        examples = build_room_queries(history, sites, _TRAINING_TIMES)[-_MAX_ROWS:]
        room_days = {example.room_day for example in examples}
        return cls(examples) if len(room_days) >= _MIN_ROOM_DAYS else None

    def predict(self, queries: Sequence[RoomQuery]) -> FloatArray:
        """Return the 19 quantiles of remaining minutes, with one row for each of `queries`."""
        features = self._build_features(queries)
        quantiles = np.column_stack([booster.predict(features, num_threads=1) for booster in self._boosters])
        return np.sort(np.maximum(quantiles, 0.0))

    def _build_features(self, queries: Sequence[RoomQuery]) -> FloatArray:
        rows = [
            (
                self._site_codes.get(query.room_day.site, np.nan),
                self._room_codes.get(_format_room_key(query), np.nan),
                *query.features,
            )
            for query in queries
        ]
        return np.array(rows, dtype=float)


def _format_room_key(query: RoomQuery) -> str:
    return f"{query.room_day.site}/{query.room_day.room}"


def _build_category_codes(names: Sequence[str]) -> dict[str, int]:
    return {name: code for code, name in enumerate(sorted(set(names)))}
