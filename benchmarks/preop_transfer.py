"""Compares base, local-only and adapted preoperative models at a small site.

python -m benchmarks.preop_transfer RECORDS --service "Thoracic surgery"
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.models.preop.pipeline import PreopModel
from orcast.schemas.forecasts import MEDIAN_INDEX
from orcast.schemas.record_files import read_records
from tests.splits import split_by_patient


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("records", type=Path)
    parser.add_argument("--service", default="Thoracic surgery", help="the service that represents the small site")
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--splits", type=int, nargs="+", default=[21, 22, 23, 24], metavar="SEED")
    arguments = parser.parse_args()
    history = History.from_charts(
        build_charts(record for record in read_records(arguments.records) if record.kind != "vitals").values()
    )

    def fit_preop(cases, base=None):
        return PreopModel.fit(cases, history.span, seed=0, quick=False, base=base, on_progress=lambda message: None)[0]

    site_cases = [case for case in history.cases if case.booking.service == arguments.service]
    patients = {case.patient for case in site_cases}
    base, errors = fit_preop([case for case in history.cases if case.patient not in patients]), defaultdict(list)
    for seed in arguments.splits:
        training, test = split_by_patient(site_cases, 2, seed)
        sample = [training[row] for row in np.random.default_rng(seed).permutation(len(training))[: arguments.cases]]
        for name, model in (("base", base), ("alone", fit_preop(sample)), ("adapted", fit_preop(sample, base))):
            medians = model.predict([case.booking for case in test]).quantiles[:, MEDIAN_INDEX]
            errors[name].append(np.abs(medians - [case.minutes for case in test]).mean())
    for name, split_errors in errors.items():
        print(f"{name:8} MAE {np.mean(split_errors):.1f}; by split {np.round(split_errors, 1)}")


if __name__ == "__main__":
    main()
