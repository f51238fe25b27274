"""Compares a worker's published outputs with a replay of the same records."""

from dataclasses import dataclass

import numpy as np

from orcast.charts.chart import build_charts
from orcast.config.settings_file import load_sites
from orcast.models.model import Model
from orcast.simulator.replay import replay_cases, replay_sites

TOLERANCE = 0.01


@dataclass
class Outputs:
    """The last forecast for each case and whole minute, and the identifying fields of each alert."""

    forecasts: dict
    alerts: set

    @classmethod
    def from_messages(cls, forecasts, alerts):
        return cls(
            {
                (forecast.case_id, forecast.as_of): forecast
                for forecast in forecasts
                if forecast.state == "running" and forecast.as_of.timestamp() % 60 == 0
            },
            {(alert.id, alert.type, alert.state, alert.as_of, alert.room, alert.case_id) for alert in alerts},
        )

    @classmethod
    def from_replay(cls, records, deployment):
        model = Model.load(deployment.model_directory)
        sites = load_sites(deployment.settings_path)
        clock_options = {"every_minutes": 1, "until": max(record.documented_at for record in records).timestamp()}
        case_outputs = list(replay_cases(build_charts(records).values(), model, sites, **clock_options))
        site_outputs = replay_sites(
            case_outputs,
            model.habits,
            sites,
            **clock_options,
        )
        return cls.from_messages(
            [forecast for case_output in case_outputs for forecast in case_output.forecasts],
            [alert for site_output in site_outputs for alert in site_output.alerts],
        )

    @classmethod
    def from_topics(cls, deployment):
        return cls.from_messages(deployment.read_messages("forecasts"), deployment.read_messages("alerts"))

    def compare_with(self, expected):
        """Return the keys of `expected` that are missing, and the keys that differ or are unexpected."""
        lost = [*(expected.forecasts.keys() - self.forecasts.keys()), *(expected.alerts - self.alerts)]
        mismatched = [
            key
            for key, actual in self.forecasts.items()
            if not _are_forecasts_equal(actual, expected.forecasts.get(key))
        ]
        return lost, [*mismatched, *(self.alerts - expected.alerts)]


def _are_forecasts_equal(actual, expected_forecast):
    def get_numeric_fields(forecast):
        return [
            forecast.elapsed_minutes,
            *forecast.remaining_quantiles,
            *(overrun.probability for overrun in forecast.overruns),
        ]

    def get_exact_fields(forecast):
        return forecast.site, forecast.room, forecast.fallback, [overrun.shift_end for overrun in forecast.overruns]

    return (
        expected_forecast
        and get_exact_fields(actual) == get_exact_fields(expected_forecast)
        and np.abs(np.subtract(get_numeric_fields(actual), get_numeric_fields(expected_forecast))).max() <= TOLERANCE
    )
