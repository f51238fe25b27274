import time
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from orcast.models.forecaster import build_scoring_requests, build_tick_times
from orcast.models.intraop.batch import build_booking_contexts
from orcast.models.intraop.dataset import build_examples, build_training_batches
from orcast.models.intraop.inference import EnsembleRunner
from orcast.models.intraop.training import LstmTrainingConfig
from orcast.models.model import Model
from orcast.models.training import PRESETS, train_model
from orcast.schemas.record_files import write_records
from orcast.simulator.hospital.scheduling import simulate
from tests.builders import make_booking, make_event, make_vitals, to_timestamp
from tests.models.builders import build_history, generate_unbooked_cases


def predict_median_remaining(model, minute, *records):
    [case] = build_history([make_event(model.span.start, 0), *records, make_event(model.span.stop, 600)]).cases
    requests = build_scoring_requests(case, model.span, np.array([to_timestamp(minute)]))
    return model.forecast(requests).quantiles(np.array([0.5])).item()


def shorten_training():
    """Return a context manager in which every preset trains for only a few updates."""
    config = LstmTrainingConfig(epochs=1, min_updates=24, max_updates=60, cases_per_update=8)
    return patch.dict(PRESETS, {name: (architecture, config) for name, (architecture, _) in PRESETS.items()})


def train_briefly(history, preset="quick", seed=0):
    with shorten_training():
        return train_model(history, preset=preset, seed=seed)


@pytest.fixture(scope="module")
def room_span_model():
    return train_model(build_history(generate_unbooked_cases(150, "room_in", "room_out")), preset="quick")


@pytest.fixture(scope="module")
def fine_tuned_model(room_span_model):
    records = generate_unbooked_cases(100, "room_in", "room_out", end_signal="custom_b", seed=1)
    return train_model(build_history(records), base=room_span_model)


@pytest.fixture(scope="module")
def history():
    return build_history(generate_unbooked_cases(30))


@pytest.fixture(scope="module", params=["quick", "published"])
def preset(request):
    return request.param


@pytest.fixture(scope="module")
def models_by_seed(history, preset):
    return {seed: train_briefly(history, preset, seed) for seed in (1, 2)}


def test_span_is_room_when_records_have_only_room_times(room_span_model):
    assert room_span_model.span.name == "room"


def test_model_has_no_lstm_when_records_have_few_event_types(room_span_model):
    assert not room_span_model.members


def test_model_learns_site_specific_event_without_bookings(room_span_model):
    assert predict_median_remaining(room_span_model, 22, make_event("custom_a", 20)) == pytest.approx(8, abs=3)
    assert predict_median_remaining(room_span_model, 22) > 25


def test_fine_tuning_learns_new_event(room_span_model, fine_tuned_model):
    new_event = make_event("custom_b", 20)

    assert predict_median_remaining(room_span_model, 22, new_event) > 25
    assert predict_median_remaining(fine_tuned_model, 22, new_event) < 15


def test_fine_tuning_retains_event_of_base_model(fine_tuned_model):
    assert predict_median_remaining(fine_tuned_model, 22, make_event("custom_a", 20)) < 15


def test_fine_tuning_appends_new_signal_to_base_lstm_weights(model, monkeypatch):
    config = LstmTrainingConfig(epochs=1, min_updates=12, max_updates=12, cases_per_update=4, learning_rate=1e-4)
    monkeypatch.setattr("orcast.models.intraop.training._FINE_TUNING_CONFIG", config)
    readings = [make_vitals({"new_signal": index}, 100 * index + 5, case_id=f"0-{index}") for index in range(20)]

    fine_tuned = train_model(build_history([*generate_unbooked_cases(20), *readings]), preset="quick", base=model)

    assert list(fine_tuned.vocabulary.signals) == [*model.vocabulary.signals, "new_signal"]
    base_weights = model.members[0].encoders.step_input.signals.detach()
    weights = fine_tuned.members[0].encoders.step_input.signals.detach()
    np.testing.assert_allclose(weights[: len(base_weights)], base_weights, atol=0.01)
    assert 0 < weights[len(base_weights) :].abs().max() < 0.01


def test_training_batches_give_same_outputs_as_inference(model):
    cases = build_history(simulate(30, seed=5)).cases
    requests_by_case = [
        build_scoring_requests(case, model.span, build_tick_times(case.start, case.stop)) for case in cases
    ]
    assert any(len(requests) > 1 for requests in requests_by_case), "the data must include a corrected case"
    lstm_runner = EnsembleRunner(replace(model.ensemble, pool=None), model.span)
    float32_network = type(model.members[0])(model.architecture, model.vocabulary).eval()
    float32_network.load_state_dict(model.members[0].state_dict())

    for case, requests in zip(cases, requests_by_case, strict=True):
        for request in requests[-1:]:
            bookings = [request.booking]
            [context] = build_booking_contexts(bookings, model.preop.predict(bookings), model.vocabulary)
            example = list(build_examples(case, model.span, context, fold=0))[-1]
            [batch] = build_training_batches([example], model.vocabulary, np.random.default_rng(0))
            if not len(batch.remaining_minutes):
                continue

            training_mu = float32_network(batch.inputs)[0].detach().numpy()[:, 1]
            distribution, _ = lstm_runner.forecast([request], [None], model.build_contexts)

            rows = batch.inputs.step_indices.numpy() - example.first_scored_step
            np.testing.assert_allclose(case.stop - request.timestamps[rows], batch.remaining_minutes * 60, atol=1)
            np.testing.assert_allclose(training_mu, distribution.mu[rows], atol=1e-3)


def test_train_command_reports_excluded_cases_by_reason(orcast, tmp_path):
    invalid_records = [
        make_event("anaesthesia_start", 50, case_id="negative"),
        make_event("anaesthesia_stop", 40, case_id="negative"),
        make_event("anaesthesia_start", 0, case_id="too long"),
        make_event("anaesthesia_stop", 5000, case_id="too long"),
        make_event("anaesthesia_start", 0, case_id="no stop"),
        make_booking(case_id="cancelled", cancelled=True),
    ]
    write_records(tmp_path / "records.jsonl", [*generate_unbooked_cases(30), *invalid_records])

    with shorten_training():
        output = orcast("train", tmp_path / "records.jsonl", "--preset", "quick", "--out", tmp_path / "model").output

    assert "30 finished cases" in output
    assert "Left out 4" in output
    assert "Feed-forward network" in output
    for reason in ("not after anaesthesia_start", "1 longer than 48 hours", "1 no anaesthesia_stop", "1 cancelled"):
        assert reason in output


def test_train_command_rejects_too_few_cases_without_writing_model(orcast, tmp_path):
    write_records(tmp_path / "records.jsonl", generate_unbooked_cases(3))

    output = orcast("train", tmp_path / "records.jsonl", "--out", tmp_path / "model", fails=True).output

    assert "at least 20 finished cases" in output
    assert not (tmp_path / "model").exists()


def test_seed_determines_model_id(history, preset, models_by_seed):
    retrained = train_briefly(history, preset, seed=1)

    assert retrained.id == models_by_seed[1].id != models_by_seed[2].id


def test_model_round_trips_when_saved_over_another(history, models_by_seed, tmp_path):
    original = models_by_seed[1]
    models_by_seed[2].save(tmp_path / "model")

    original.save(tmp_path / "model")
    loaded = Model.load(tmp_path / "model")

    assert loaded.id == original.id
    assert loaded.is_trained_on(history.cases[0])
    expected = predict_median_remaining(original, 9)
    assert predict_median_remaining(loaded, 9, make_vitals({"bis": 40}, 3)) == pytest.approx(expected, rel=1e-9)


def test_training_case_is_recognised_under_another_id(tmp_path):
    records = list(simulate(30, 5))
    train_briefly(build_history(records)).save(tmp_path / "model")
    renamed_records = [record.model_copy(update={"case_id": f"again {record.case_id}"}) for record in records]

    model = Model.load(tmp_path / "model")

    assert all(map(model.is_trained_on, build_history(renamed_records).cases))
    assert not any(map(model.is_trained_on, build_history(simulate(30, 6)).cases))


def test_model_trains_on_only_start_and_stop_events():
    records = [record for record in generate_unbooked_cases(60) if record.name != "custom_a"]

    model = train_briefly(build_history(records))

    median_minutes = predict_median_remaining(model, 5)
    assert 25 < median_minutes < 75
    assert predict_median_remaining(model, 5, make_event("procedure_finish", 4)) == median_minutes


def test_saved_model_records_training_dates(tmp_path):
    history = build_history(generate_unbooked_cases(20))
    start_time = time.time()

    train_briefly(history).save(tmp_path / "model")

    dates = Model.load(tmp_path / "model").dates
    assert start_time - 1 <= dates.trained_at.timestamp() <= time.time() + 1
    assert dates.latest_case_at.timestamp() == pytest.approx(history.cases[-1].stop)
