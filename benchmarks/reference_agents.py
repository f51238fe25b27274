"""The two reference Faust agents for the worker's throughput, with the worker's Faust settings and event loop.

`python -m benchmarks.reference_agents rerun|empty MODEL` prints a line for each hundred messages.
"""

import sys
from dataclasses import astuple
from pathlib import Path

import faust
import numpy as np
import safetensors.numpy
import torch
import uvloop
from redis.asyncio import Redis

from benchmarks.timing import WORK_DIRECTORY
from orcast.charts.state_intervals import build_state_intervals
from orcast.charts.vitals_frames import ceil_to_minute
from orcast.common.time import MINUTE
from orcast.models.intraop.batch import BookingContext, InputBatch, build_booking_contexts
from orcast.models.intraop.features import build_initial_feature_state, compute_features
from orcast.models.intraop.windows import ChartWindow, Observations, WindowBatch, collect_windows, compute_window_origin
from orcast.models.model import Model
from orcast.schemas.forecasts import QUANTILE_LEVELS, Forecast
from orcast.schemas.wire.avro import decode_message, encode_message
from orcast.streams.backends.connection import Connection
from orcast.streams.backends.kafka.faust_app import build_faust_settings

REPORT_INTERVAL_MESSAGES = 100


def serialize_case(chart, model, now):
    """Serialise `chart` as arrays, so that the rerun agent spends no time on old records or on the booking."""
    interval = build_state_intervals(chart, model.span)[-2]  # The last interval is the one after abandonment.
    window = ChartWindow(
        chart, interval.start, compute_window_origin(chart, model.span, now), now, now, is_initial=True
    )
    minutes = collect_windows([window], model.vocabulary)
    [context] = build_booking_contexts([interval.booking], model.preop.predict([interval.booking]), model.vocabulary)
    names = {"categories": np.array(context.categories, int), "fragments": np.array(context.subwords, int)}
    times = np.array([interval.start, window.after + MINUTE])
    observations = {
        "readings": np.column_stack(astuple(minutes.readings)),
        "marks": np.column_stack(astuple(minutes.token_events)),
    }
    return safetensors.numpy.save(names | observations | {"estimate": context.estimate, "times": times})


def to_observations(rows):
    case, step, index, occurred, value = rows.T
    return Observations(case.astype(int), step.astype(int), index.astype(int), occurred, value)


@torch.inference_mode()
def recompute_forecast(case, record, model):
    """Add the vitals `record` to `case`, and run the networks over all of its minutes."""
    vocabulary = model.vocabulary
    start, first_step_time = case["times"]
    now = record.documented_at.timestamp()
    step = int((ceil_to_minute(now) - first_step_time) / MINUTE)
    elapsed = (now - start) / MINUTE
    signal_indices = vocabulary.indices["signals"]
    frame = [
        (0, step, signal_indices[name], elapsed, value)
        for name, value in record.values.items()
        if name in signal_indices
    ]
    case["readings"] = np.concatenate([case["readings"][case["readings"][:, 1] < step], np.reshape(frame, (-1, 5))])
    step_minutes = np.minimum((first_step_time - start) / MINUTE + np.arange(step + 1), elapsed)
    minutes = WindowBatch(
        np.array([step + 1]), step_minutes[None], to_observations(case["readings"]), to_observations(case["marks"])
    )
    features, _ = compute_features(minutes, build_initial_feature_state(vocabulary)[None], vocabulary)
    context = BookingContext(case["categories"].tolist(), case["fragments"].tolist(), case["estimate"])
    batch = InputBatch.from_features(
        features, [context], np.array([0]), np.array([step]), context.estimate[None], vocabulary, torch.float32
    )
    initial_state = torch.zeros(len(model.members), 2, 1, model.architecture.width)
    parameters, _ = model.ensemble.run_batch(batch, initial_state, minutes.step_counts)
    [remaining_quantiles] = (
        model.ensemble.build_distribution(parameters.double().numpy(), step_minutes[-1:])
        .quantiles(np.array(QUANTILE_LEVELS))
        .tolist()
    )
    forecast_fields = {
        "case_id": record.case_id,
        "site": "main",
        "state": "running",
        "span": model.span.name,
        "model": model.id,
    }
    return Forecast(
        **forecast_fields, as_of=record.documented_at, elapsed_minutes=elapsed, remaining_quantiles=remaining_quantiles
    )


async def run_agent(kind, model):
    connection = Connection.from_environment()
    app = faust.App(connection.prefix, datadir=WORK_DIRECTORY / "faust", **build_faust_settings(connection))
    redis = Redis.from_url(**connection.build_redis_options())
    for member in model.members:
        member.float()  # Faster than the worker's double precision.

    @app.agent(app.topic(connection.get_topic_name("vitals")))
    async def process_messages(stream):
        count = 0
        async for data in stream:
            if kind == "rerun":
                record = decode_message(data)
                key = f"{connection.prefix}:{record.case_id}"
                case = safetensors.numpy.load(await redis.get(key))
                forecast = encode_message(recompute_forecast(case, record, model))
                await redis.set(key, safetensors.numpy.save(case))
                await app.producer.send(
                    connection.get_topic_name("forecasts"), key.encode(), forecast, None, None, None
                )
            count += 1
            if count % REPORT_INTERVAL_MESSAGES == 0:
                print(count, flush=True)

    await app.start()
    await app.wait_until_stopped()


if __name__ == "__main__":
    uvloop.run(run_agent(sys.argv[1], Model.load(Path(sys.argv[2]))))
