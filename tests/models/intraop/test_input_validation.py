"""Doses and readings are converted to the training units, or else ignored."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orcast.charts.chart import build_charts
from orcast.common.time import to_utc_datetime
from orcast.models.intraop.dose_units import convert_amount, select_common_unit
from orcast.models.intraop.vocabulary import Vocabulary
from orcast.models.intraop.windows import ChartWindow, collect_windows
from orcast.schemas.records import SPANS, EventRecord, MedicationRecord, VitalsRecord
from orcast.simulator.replay import replay_cases
from tests.models.builders import build_history

START = 1_800_000_000.0
SPAN = SPANS["anaesthesia"]


def build_time_fields(minute):
    return {"occurred_at": to_utc_datetime(START + 60 * minute), "documented_at": to_utc_datetime(START + 60 * minute)}


def generate_case_records(etco2, dose=(100, "mcg"), case_id="c"):
    """Yield a case with one fentanyl `dose`, and a reading per minute for each of `etco2` that is not None."""
    amount, unit = dose
    yield EventRecord(case_id=case_id, name=SPAN.start, **build_time_fields(0))
    yield MedicationRecord(case_id=case_id, name="fentanyl", dose=amount, unit=unit, **build_time_fields(2))
    for minute, value in enumerate(etco2, 1):
        if value is not None:
            yield VitalsRecord(case_id=case_id, values={"etco2": value}, **build_time_fields(minute))
    yield EventRecord(case_id=case_id, name=SPAN.stop, **build_time_fields(len(etco2) + 1))


@pytest.fixture(scope="module")
def vocabulary():
    doses = [(50, "mcg"), (0.1, "mg"), (150, "µg"), (75, "mcg"), (200, "mcg"), (2, "mL")]
    records = [
        record
        for index, dose in enumerate(doses)
        for record in generate_case_records([0, 30 + index, 35, -999], dose, case_id=str(index))
    ]
    return Vocabulary().extend_with_cases(build_history(records).cases, SPAN)


def collect_window(records, vocabulary, after=0, until=30):
    window = ChartWindow(
        build_charts(records)["c"], START, START + 60 * after, START + 60 * until, START + 60 * until, not after
    )
    return collect_windows([window], vocabulary)


@pytest.mark.parametrize(
    ("amount", "unit", "target_unit", "expected"),
    [
        (0.1, "mg", "mcg", 100),
        (2, "Grams", "MG", 2000),
        (6, "mg/hr", "ug/min", 100),
        (0.1, "ug/(kg.min)", "mcg/kg/h", 6),
        (0.1, "ug.kg-1.min-1", "micrograms per kg per hour", 6),
        (5, "[iU]", "Units", 5),
        (2, "puffs", "puff", 2),
        (5, "", "mg", 5),
        (5, "mL", "mg", None),
        (5, "mg/kg", "mg", None),
        (5, "mcg/min", "mcg/kg/min", None),
    ],
)
def test_convert_amount_converts_only_within_dimension(amount, unit, target_unit, expected):
    assert convert_amount(amount, unit, target_unit) == expected


def test_common_unit_is_most_frequent_within_most_frequent_dimension():
    assert select_common_unit(["mL", "mL", "mL", "mg", "mg", "mcg", "g", ""]) == "mg"


def test_vocabulary_converts_training_doses_to_common_unit(vocabulary):
    assert vocabulary.units["medication:fentanyl"] == "mcg"
    assert np.expm1(vocabulary.tokens["medication:fentanyl"].centre) == pytest.approx(100)


def test_vocabulary_excludes_sentinel_values_from_signal_scale(vocabulary):
    assert vocabulary.signals["etco2"].low == 0


def encode_dose(vocabulary, amount, unit):
    return collect_window(generate_case_records([35], (amount, unit)), vocabulary).token_events.values.tolist()


def test_dose_encoding_is_equal_across_convertible_units(vocabulary):
    assert encode_dose(vocabulary, 0.15, "mg") == encode_dose(vocabulary, 150, "mcg")


def test_inconvertible_dose_is_encoded_as_missing(vocabulary):
    missing = encode_dose(vocabulary, None, None)

    assert encode_dose(vocabulary, 150, "mL") == missing != encode_dose(vocabulary, 150, "mcg")


def test_out_of_range_reading_is_kept_only_after_signal_is_validated(vocabulary):
    records = generate_case_records([4, 0, 35, 36, 37, 5, -999, 8388607, 35])

    readings = collect_window(records, vocabulary).readings

    assert readings.values.tolist() == [0, 35, 36, 37, 5, 35]


@given(st.lists(st.sampled_from([None, 0, 4.5, 35, 120, -1]), min_size=12, max_size=12), st.integers(1, 11))
def test_validation_is_independent_of_window_boundaries(vocabulary, etco2, split_minute):
    records = list(generate_case_records(etco2))

    first = collect_window(records, vocabulary, 0, split_minute).readings.values.tolist()
    second = collect_window(records, vocabulary, split_minute, 12).readings.values.tolist()

    assert first + second == collect_window(records, vocabulary, 0, 12).readings.values.tolist()


@pytest.fixture
def legacy_vocabulary(vocabulary):
    """A vocabulary as in release 0.1.0, with no reference ranges or units."""
    return vocabulary.model_copy(update={"reference_ranges": {}, "units": {}})


def test_legacy_vocabulary_skips_validation(legacy_vocabulary):
    assert collect_window(generate_case_records([4, -999]), legacy_vocabulary).readings.values.tolist() == [4, -999]


def test_legacy_vocabulary_omits_empty_fields_to_preserve_model_id(legacy_vocabulary):
    assert not {"usual", "reference_ranges", "units"} & legacy_vocabulary.model_dump().keys()


def replay_running_updates(model, records):
    charts = build_charts(records).values()
    batches = replay_cases(charts, model, {}, every_minutes=5, until=START + 3600, emit_updates=True)
    return [update for batch in batches for update in batch.updates if update.state == "running"]


def replay_quantiles(model, records):
    return [update.quantiles for update in replay_running_updates(model, records)]


def test_inputs_in_wrong_unit_do_not_affect_forecast(model):
    assert model.vocabulary.reference_ranges

    with_missing_inputs = replay_quantiles(model, generate_case_records([None] * 30, (None, None)))
    with_wrong_units = replay_quantiles(model, generate_case_records([4.7] * 30, (2, "mL")))
    with_training_units = replay_quantiles(model, generate_case_records([35] * 30))

    assert with_wrong_units == with_missing_inputs != with_training_units


def test_inputs_in_wrong_unit_are_reported_as_ignored(model):
    updates = replay_running_updates(model, generate_case_records([4.7] * 30, (2, "mL")))

    assert updates[-1].ignored == ["etco2", "fentanyl doses in mL"]


def test_inputs_in_training_unit_are_not_reported_as_ignored(model):
    updates = replay_running_updates(model, generate_case_records([35] * 30))

    assert not any(update.ignored for update in updates)
