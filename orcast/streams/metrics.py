"""The worker's Prometheus metrics. Their alerting rules are in deploy/alert-rules.yml."""

from prometheus_client import Counter, Gauge, Histogram

_PARTITION_LABELS = ["stage", "partition"]

LAG_MESSAGES = Gauge("orcast_lag_messages", "Messages in Kafka that are not yet stored", _PARTITION_LABELS)
LAG_SECONDS = Gauge("orcast_behind_seconds", "Time since the partition last reached its end offsets", _PARTITION_LABELS)
FORECAST_AGE_SECONDS = Gauge(
    "orcast_forecast_age_seconds", "Time since the partition last committed a new minute", _PARTITION_LABELS
)
OPEN_ENTRIES = Gauge("orcast_open", "Cases (booked, running or recently ended) or sites in memory", _PARTITION_LABELS)
STALE_FEED = Gauge("orcast_stale_feed", "1 while a site's records, or one kind of them, have stopped", ["site"])
READY = Gauge("orcast_ready", "1 if the worker has caught up with all its partitions")
MODEL_TRAINED_TIMESTAMP = Gauge("orcast_model_trained_timestamp_seconds", "Training time of the live model")
MODEL_LOAD_FAILED = Gauge("orcast_model_refused", "1 if the model directory holds a new model that fails to load")

MESSAGES_READ = Counter("orcast_messages_read", "Messages read from Kafka, excluding redeliveries", ["stage"])
MESSAGES_READ_DIRECTLY = Counter(
    "orcast_messages_reread", "Messages read directly, bypassing Faust, as in a backlog", ["stage"]
)
MESSAGES_SENT = Counter("orcast_messages_sent", "Messages that Kafka has acknowledged", ["topic"])
MESSAGES_REJECTED = Counter("orcast_rejections", "Messages sent to the rejected topic")
MESSAGES_LOST = Counter("orcast_messages_lost", "Messages that Kafka deleted before they were read")
COMMIT_FAILURES = Counter(
    "orcast_commit_failures", "Commits that failed, after which the partition was reloaded", ["cause"]
)
FALLBACK_FORECASTS = Counter("orcast_fallback_forecasts", "Forecasts made by the Bayesian fallback")

LIVE_ERROR_MINUTES = Histogram(
    "orcast_live_error_minutes",
    "Absolute error of the median, for every tenth minute of finished cases",
    buckets=(5, 10, 15, 30, 60, 120, 240),
)
LIVE_COVERED_FORECASTS = Counter("orcast_live_covered", "Scored forecasts whose 80% interval covered the actual end")
