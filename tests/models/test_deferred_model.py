"""`DeferredModel` gives the results of `Model`, and imports PyTorch only for running cases."""

import subprocess
import sys

import orcast
from orcast.simulator.hospital import simulate
from tests.optimization.builders import BOOKINGS_CSV

SETTINGS_TOML = '[sites.main]\ntimezone = "America/Chicago"\nshift_ends = ["15:00"]\n'


def test_plan_of_a_day_in_progress_equals_that_of_the_loaded_model(small_model, tmp_path):
    config = tmp_path / "sites.toml"
    config.write_text(SETTINGS_TOML)
    records = list(simulate(12, 3))

    actual, expected = (
        orcast.plan(records, model, config=config, at="2027-03-01T10:00")
        for model in (small_model, orcast.load_model(small_model))
    )

    assert {"running", "waiting"} <= {case["state"] for case in actual["cases"]}
    assert actual == expected


def test_plan_of_a_future_day_does_not_import_torch(small_model, tmp_path):
    (tmp_path / "sites.toml").write_text(SETTINGS_TOML)
    (tmp_path / "bookings.csv").write_text(BOOKINGS_CSV)
    program = (
        "import sys, orcast; orcast.plan(sys.argv[1], sys.argv[2], config=sys.argv[3]); print('torch' in sys.modules)"
    )
    arguments = [tmp_path / "bookings.csv", small_model, tmp_path / "sites.toml"]

    assert subprocess.check_output([sys.executable, "-c", program, *arguments], text=True) == "False\n"
