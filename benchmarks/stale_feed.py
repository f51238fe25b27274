"""The detection delay and the false alarm rate of `stale_feed`.

    python -m benchmarks.stale_feed MODEL [--room-days DIRECTORY]

The synthetic hospital is replayed at two-minute ticks with all records, with milestones only, and with starts and stops
only. The network was not trained on the last, so the Bayesian baseline forecasts there. DIRECTORY contains real days:
`listed_train.jsonl`, `listed_test.jsonl`, and the same for `unlisted`.
"""

import argparse
from collections import Counter
from datetime import time
from pathlib import Path
from statistics import median

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.common.time import DAY, HOUR, MINUTE
from orcast.config.sites import Site
from orcast.models.bayesian import BayesianForecaster
from orcast.models.model import Model
from orcast.schemas.record_files import read_records
from orcast.schemas.records import MILESTONES
from orcast.simulator import hospital
from orcast.simulator.replay import replay_cases, replay_sites

CASES_PER_ROOM_AND_DAY = 3
DETECTION_WINDOW_SECONDS = 2 * HOUR
RECORD_KINDS = ("case", "event", "vitals", "medication")
OUTAGE_HOURS = (8, 10, 12, 14)


def is_milestone(record, names=MILESTONES):
    return record.kind == "case" or (record.kind == "event" and record.name in names)


FEED_FILTERS = {
    "everything": lambda record: True,
    "milestones": is_milestone,
    "starts and stops": lambda record: is_milestone(record, ("anaesthesia_start", "anaesthesia_stop")),
}


def compute_feed_alerts(records, forecaster, room_model, sites, until):
    """Return the raised `stale_feed` alerts. Shift ends are removed, since only room simulation needs them."""
    sites = {name: Site(timezone=site.timezone) for name, site in sites.items()}
    replay_options = {"every_minutes": 2, "until": until}
    batches = replay_cases(build_charts(records).values(), forecaster, sites, **replay_options)
    alerts = (alert for hour in replay_sites(batches, room_model, sites, **replay_options) for alert in hour.alerts)
    return [alert for alert in alerts if alert.type == "stale_feed" and alert.state == "raised"]


def find_working_days(records, sites):
    site_by_case_id = {record.case_id: record.site for record in records if record.kind == "case"}
    starts = (record for record in records if record.kind == "event" and record.name == "anaesthesia_start")
    days = Counter((site_by_case_id[start.case_id], start.occurred_at.timestamp() // DAY) for start in starts)
    return [(site, day * DAY) for (site, day), cases in days.items() if site in sites and cases >= 2]


def print_false_alarms(name, records, forecaster, room_model, sites):
    end = max(record.documented_at for record in records).timestamp()
    alerts = compute_feed_alerts(records, forecaster, room_model, sites, end)
    causes = dict(Counter(alert.cause for alert in alerts))
    print(
        f"{name}: {len(alerts)} false alarms in {len(find_working_days(records, sites))} days {causes or ''}",
        flush=True,
    )


def is_near_outage(record, outage_start):
    lookback_seconds = 2 * DAY if record.kind == "case" else 20 * HOUR
    return outage_start - lookback_seconds < record.documented_at.timestamp() < outage_start + DETECTION_WINDOW_SECONDS


def print_detection_delays(name, records, forecaster, room_model, stopped_kinds, day_count):
    """Print the delays when `stopped_kinds` stop at each of `OUTAGE_HOURS` on each of the first `day_count` days."""
    site = hospital.SITES["main"]
    delay_minutes = []
    for _, day in find_working_days(records, hospital.SITES)[:day_count]:
        for hour in OUTAGE_HOURS:
            outage_start = site.to_timestamp(site.get_working_day(day + 18 * HOUR), time(hour))
            day_records = [record for record in records if is_near_outage(record, outage_start)]
            sent_records = [
                record
                for record in day_records
                if record.kind not in stopped_kinds or record.documented_at.timestamp() <= outage_start
            ]
            alerts = compute_feed_alerts(
                sent_records, forecaster, room_model, hospital.SITES, outage_start + DETECTION_WINDOW_SECONDS
            )
            delays = (alert.as_of.timestamp() - outage_start for alert in alerts)
            delay_minutes.append(min((delay for delay in delays if delay > 0), default=float("inf")) / MINUTE)
    print(f"{name}: raised after a median of {median(delay_minutes):.0f} minutes; all: {delay_minutes}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="trained on the synthetic hospital")
    parser.add_argument("--room-days", type=Path)
    parser.add_argument("--rooms", type=int, nargs="*", default=[16, 6, 2])
    parser.add_argument("--days", type=int, default=20)
    parser.add_argument("--cut-days", type=int, default=3)
    parser.add_argument("--seed", type=int, default=302)
    arguments = parser.parse_args()
    model = Model.load(arguments.model)

    for rooms in arguments.rooms:
        records = list(hospital.simulate(rooms * CASES_PER_ROOM_AND_DAY * arguments.days, arguments.seed, rooms=rooms))
        for feed, is_sent in FEED_FILTERS.items():
            sent_records = list(filter(is_sent, records))
            forecaster = model.fallback if feed == "starts and stops" else model
            print_false_alarms(f"{rooms} rooms, {feed}", sent_records, forecaster, model.habits, hospital.SITES)
            if rooms == 16:
                print_detection_delays(
                    "  all stop", sent_records, forecaster, model.habits, RECORD_KINDS, arguments.cut_days
                )
            if rooms == 16 and feed == "everything":
                for kind in RECORD_KINDS[1:]:
                    print_detection_delays(
                        f"  {kind} stops", sent_records, forecaster, model.habits, [kind], day_count=1
                    )

    for kind in ("listed", "unlisted") if arguments.room_days else ():
        training = list(read_records(arguments.room_days / f"{kind}_train.jsonl"))
        test = list(read_records(arguments.room_days / f"{kind}_test.jsonl"))
        forecaster = BayesianForecaster.fit(History.from_charts(build_charts(training).values()))
        sites = {record.site: Site(timezone="Europe/Berlin") for record in training if record.kind == "case"}
        print_false_alarms(f"real days, {kind}", training + test, forecaster, model.habits, sites)


if __name__ == "__main__":
    main()
