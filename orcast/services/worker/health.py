"""The worker's /live, /ready and /metrics. Both probes measure progress, so a stalled process fails them."""

import time
from collections.abc import Sequence

from orcast.services.probes import LIVENESS_TIMEOUT_SECONDS, serve_probes
from orcast.services.worker.stage_status import Stage
from orcast.streams import metrics


class HealthServer:
    """Serves the probes and metrics of `stages`."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = stages

    def is_live(self) -> bool:
        """Return whether every stage has made progress within `LIVENESS_TIMEOUT_SECONDS`."""
        return all(
            time.monotonic() - stage.get_status().last_progress_at < LIVENESS_TIMEOUT_SECONDS for stage in self._stages
        )

    def is_ready(self) -> bool:
        """Return whether every assigned partition has caught up with its topics."""
        return all(stage.get_status().is_caught_up for stage in self._stages)

    async def serve(self, host: str, port: int) -> None:
        """Start serving on `host` and `port`, and log the bound port."""
        probes = {"live": self.is_live, "ready": self.is_ready}
        await serve_probes(host, port, probes, self.refresh_metrics)

    def refresh_metrics(self) -> None:
        """Set the gauges from the current tasks. It can be called from any thread."""
        metrics.READY.set(self.is_ready())
        for gauge in (
            metrics.LAG_MESSAGES,
            metrics.LAG_SECONDS,
            metrics.FORECAST_AGE_SECONDS,
            metrics.OPEN_ENTRIES,
            metrics.STALE_FEED,
        ):
            gauge.clear()
        for status in (stage.get_status() for stage in self._stages):
            for task in status.tasks:
                labels = (status.name, task.partition)
                metrics.LAG_MESSAGES.labels(*labels).set(task.lag)
                metrics.LAG_SECONDS.labels(*labels).set(task.lag_seconds)
                metrics.FORECAST_AGE_SECONDS.labels(*labels).set(time.monotonic() - task.last_tick_at)
                metrics.OPEN_ENTRIES.labels(*labels).set(task.entry_count)
                for site, is_stale in task.stale_feeds.items():
                    metrics.STALE_FEED.labels(site).set(is_stale)
