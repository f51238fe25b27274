"""Retraining a model from the archive, replacing the live model, and rolling it back."""

import re
import shutil
from datetime import date
from types import SimpleNamespace

import pandas as pd
import pytest

import orcast as api
from orcast.archive.writer import open_archive
from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.common.time import to_utc_datetime
from orcast.evaluation.backtest import BacktestDataset
from orcast.models.model import Model
from orcast.models.storage.manifest import MANIFEST_FILE_NAME, copy_model, verify_model, write_manifest
from orcast.models.storage.reloader import ModelReloader
from orcast.simulator.hospital.scheduling import simulate
from tests.builders import make_booking, make_event


def build_past_cases(records):
    return History.from_charts(build_charts(records).values()).cases


def compute_mean_crps(directory, cases):
    model = api.load_model(directory)
    dataset = BacktestDataset.from_cases(cases, model.span, {}, include_progress_rows=False)
    return dataset.score_forecaster(model).crps.mean()


@pytest.fixture(scope="module")
def spreadsheet_model(tmp_path_factory):
    export = pd.DataFrame(
        {
            "Case": f"old-{index}",
            "Room": case.booking.room,
            "Procedure": case.booking.procedure,
            "Scheduled minutes": case.booking.scheduled_minutes,
            "Anesthesia start": to_utc_datetime(case.start),
            "Anesthesia stop": to_utc_datetime(case.stop),
        }
        for index, case in enumerate(build_past_cases(simulate(200, 5, start=date(2026, 6, 1))))
    )
    directory = tmp_path_factory.mktemp("spreadsheet") / "model"
    api.train(export, preset="quick", timezone="America/Chicago").save(directory)
    return directory


@pytest.fixture
def live_directory(tmp_path, spreadsheet_model):
    return shutil.copytree(spreadsheet_model, tmp_path / "model")


@pytest.fixture(scope="module")
def replacement(orcast, spreadsheet_model, small_model, tmp_path_factory):
    """The result of `orcast refresh --replace` on an archive with vitals and drugs, from the spreadsheet model."""
    directory = tmp_path_factory.mktemp("replacement")
    live_directory = shutil.copytree(spreadsheet_model, directory / "model")
    (live_directory / "notes.txt").write_text("A user's file")
    with open_archive(directory / "archive", "orcast") as archive:
        for record in api.read_records(small_model.parent / "records.jsonl"):
            archive.add_message(record)
        archive.commit([])
    result = orcast("refresh", directory / "archive", "--model", live_directory, "--preset", "quick", "--replace")
    return SimpleNamespace(directory=directory, output=result.stdout)


def test_replacement_retains_previous_model(replacement, spreadsheet_model):
    original = verify_model(spreadsheet_model)

    pattern = rf"Replaced model {original.id} with \w+: on \d+ cases that neither has seen, .* below .*\n"
    assert re.fullmatch(pattern, replacement.output)
    assert verify_model(replacement.directory / "model.previous") == original


def test_replacement_reduces_error_on_later_cases(replacement):
    cases = build_past_cases(simulate(80, 6, start=date(2027, 6, 1)))

    new_crps = compute_mean_crps(replacement.directory / "model", cases)
    previous_crps = compute_mean_crps(replacement.directory / "model.previous", cases)

    assert new_crps < 0.9 * previous_crps


def test_rollback_restores_previous_model_once(orcast, replacement, spreadsheet_model, tmp_path):
    directory = shutil.copytree(replacement.directory, tmp_path / "copy")
    live_directory = directory / "model"
    original, replaced = verify_model(spreadsheet_model), verify_model(live_directory)

    first_output, second_output = (orcast("refresh", "--model", live_directory, "--go-back").output for _ in range(2))

    assert f"Went back to model {original.id}" in first_output
    assert "already" in second_output
    assert (verify_model(live_directory), verify_model(directory / "model.candidate")) == (original, replaced)
    assert (live_directory / "notes.txt").exists()


def test_rollback_requires_previous_model(orcast, live_directory):
    assert "no model to go back to" in orcast("refresh", "--model", live_directory, "--go-back", fails=True).output


@pytest.mark.parametrize(("is_candidate_better", "replace"), [(True, False), (False, True)])
def test_live_model_is_retained_unless_better_candidate_is_requested(
    spreadsheet_model, small_model, tmp_path, monkeypatch, is_candidate_better, replace
):
    current, candidate = (spreadsheet_model, small_model) if is_candidate_better else (small_model, spreadsheet_model)
    live_directory = shutil.copytree(current, tmp_path / "model")
    records = list(simulate(80, 6, start=date(2027, 6, 1)))
    training_cases = []

    def load_candidate(history, **options):
        training_cases.extend(history.cases)
        return api.load_model(candidate)

    monkeypatch.setattr("orcast.models.training.train_model", load_candidate)

    result = api.refresh(records, live_directory, replace=replace)

    assert (result.is_no_worse, result.replaced) == (is_candidate_better, False)
    assert str(result).startswith("Replace the live model" if is_candidate_better else "Keep the live model")
    assert verify_model(live_directory).id == verify_model(current).id
    assert verify_model(tmp_path / "model.candidate").id == verify_model(candidate).id
    holdout_cases = build_past_cases(records)[-50:]
    assert training_cases
    assert not {case.patient for case in training_cases} & {case.patient for case in holdout_cases}


def make_records_with_unseen_cases(unseen_count, monkeypatch):
    """Return the records of 1,000 cases that count as training cases of the live model, then `unseen_count` others.

    Training is patched to raise an error that reports how many unseen cases it received.
    """
    records = []
    for index in range(1_000 + unseen_count):
        case_id = f"case {index}"
        records.append(make_booking(case_id=case_id))
        records.append(make_event("anaesthesia_start", 100 * index, case_id=case_id))
        records.append(make_event("anaesthesia_stop", 100 * index + 60, case_id=case_id))
    trained_ids = {case.chart.case_id for case in build_past_cases(records)[:1_000]}

    def report_unseen_count(history, **options):
        raise api.OrcastError(f"received {sum(case.chart.case_id not in trained_ids for case in history.cases)} unseen")

    monkeypatch.setattr(api.Model, "is_trained_on", lambda model, case: case.chart.case_id in trained_ids)
    monkeypatch.setattr("orcast.models.training.train_model", report_unseen_count)
    return records


def test_candidate_is_trained_on_unseen_cases(live_directory, monkeypatch):
    records = make_records_with_unseen_cases(120, monkeypatch)

    with pytest.raises(api.OrcastError, match="received 60 unseen"):
        api.refresh(records, live_directory)


def test_refresh_is_skipped_with_too_few_unseen_cases(live_directory, monkeypatch):
    records = make_records_with_unseen_cases(60, monkeypatch)

    result = api.refresh(records, live_directory, replace=True)

    assert str(result).endswith("new cases to learn from, and there are 10.")


def test_reloader_returns_last_valid_model(live_directory, small_model):
    reloader = ModelReloader(live_directory, Model.load)
    original = reloader.get_latest_model()

    (live_directory / MANIFEST_FILE_NAME).write_text("damaged")
    assert reloader.get_latest_model() is original

    copy_model(small_model, live_directory)
    assert reloader.get_latest_model().id == verify_model(small_model).id


def test_model_copy_removes_files_of_replaced_model(live_directory, spreadsheet_model):
    manifest = verify_model(live_directory)
    (live_directory / MANIFEST_FILE_NAME).unlink()
    (live_directory / "optional.json").write_text("{}")
    write_manifest(live_directory, manifest.id, manifest.span, manifest.dates)

    copy_model(spreadsheet_model, live_directory)

    assert not (live_directory / "optional.json").exists()
