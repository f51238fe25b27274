from datetime import date

import numpy as np
import pandas as pd
import pytest

import orcast
from orcast.charts.chart import END_OF_TIME
from orcast.evaluation.baselines.simple import PointMass
from orcast.presentation.flat_tables import QUANTILE_COLUMNS
from orcast.simulator.hospital.scheduling import simulate


class ChartInspector:
    """Forecasts 30 minutes, and records how far each chart extends past its forecast time."""

    def __init__(self):
        self.lookahead_seconds = []
        self.batch_timestamps = []

    def forecast(self, requests):
        for request in requests:
            chart = request.chart
            times = [entry.documented_time for entry in chart.get_documented_entries(0, END_OF_TIME)]
            times += [chart.last_documented_time, chart.get_last_vitals_time(END_OF_TIME) or 0, *chart.revision_times]
            self.lookahead_seconds.append(max(times) - request.timestamps[0])
        self.batch_timestamps.append({timestamp for request in requests for timestamp in request.timestamps})
        return PointMass(np.full(len(requests), 30.0))


@pytest.fixture(scope="module")
def records():
    return list(simulate(12, 3, start=date(2027, 6, 1)))


@pytest.fixture(scope="module")
def model(small_model):
    return orcast.load_model(small_model)


@pytest.fixture(scope="module")
def forecasts(records, model):
    return orcast.replay(records, model).to_pandas()


@pytest.fixture(scope="module")
def inspector():
    return ChartInspector()


@pytest.fixture(scope="module")
def report(records, model, forecasts, inspector):
    constant = forecasts.assign(**dict.fromkeys(QUANTILE_COLUMNS, 30))
    oracle = forecasts.assign(**dict.fromkeys(QUANTILE_COLUMNS, forecasts.actual_remaining_minutes.fillna(0)))
    compare = {"replay": forecasts[::-1], "constant": constant, "oracle": oracle, "object": inspector, "copy": model}
    return orcast.evaluate(records, model, compare=compare, lightgbm=False)


@pytest.fixture(scope="module")
def scores(report):
    return report.scores.to_pandas().set_index("forecaster")


@pytest.mark.parametrize("name", ["replay", "copy"])
def test_same_forecasts_score_as_model(scores, name):
    assert scores.crps[name] == pytest.approx(scores.crps["model"], abs=0.01)
    assert scores.model_gain_high[name] - scores.model_gain_low[name] < 0.01


def test_outcome_column_has_zero_error(scores):
    assert scores.crps["oracle"] == 0


def test_object_scores_as_equivalent_table(scores):
    assert scores.crps["object"] == scores.crps["constant"] > 0


@pytest.mark.usefixtures("report")
def test_object_receives_no_later_record(inspector):
    assert max(inspector.lookahead_seconds) <= 0


@pytest.mark.usefixtures("report")
def test_object_is_called_once_per_tick_in_time_order(inspector):
    timestamps = [timestamp for [timestamp] in inspector.batch_timestamps]

    assert timestamps == sorted(set(timestamps))


def test_page_ranks_compared_table(report, tmp_path):
    report.save(tmp_path / "report")

    assert '<th scope="row">oracle</th>' in (tmp_path / "report" / "report.html").read_text()


def test_report_tables_are_flat(report):
    field_types = [field.type for table in report.tables.values() for field in table.schema]

    assert {"scores", "before_surgery", "calibration"} <= report.tables.keys()
    assert not any(field_type.num_fields for field_type in field_types)


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda table: table.drop(index=5), "has no row for case {case_id} at"),
        (lambda table: table.drop(columns="q35"), "has no column named q35"),
        (lambda table: pd.concat([table, table[5:6]]), "case {case_id} at .* duplicates row 6"),
        (lambda table: table.assign(q50=table.q50.mask(table.index == 5)), "row 6 .case {case_id} .*q50 is missing"),
        (lambda table: table.assign(q90=table.q90.mask(table.index == 5, 0)), "row 6 .*q90 is below q85"),
        (lambda table: table.assign(q05="soon"), "row 1 .*q05 must be a number"),
        (lambda table: table.assign(as_of=table.as_of.dt.tz_localize(None)), "row 1 .*as_of must be a timestamp"),
        (lambda table: table.to_dict(), "must be a model, a table or an object"),
    ],
)
def test_invalid_table_is_rejected_by_name(records, model, forecasts, corrupt, expected_message):
    pattern = "'mine'.*" + expected_message.format(case_id=forecasts.case_id[5])

    with pytest.raises(orcast.OrcastError, match=pattern):
        orcast.evaluate(records, model, compare={"mine": corrupt(forecasts)}, lightgbm=False)


def test_built_in_name_is_rejected(records, model, forecasts):
    with pytest.raises(orcast.OrcastError, match="'booking' is the name of a built-in"):
        orcast.evaluate(records, model, compare={"booking": forecasts}, lightgbm=False)
