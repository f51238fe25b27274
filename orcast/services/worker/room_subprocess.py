"""The worker's side of the room stage, which runs in a subprocess on the stream clock.

Room messages are most of the work of a backlog, and a second process lets them use a second core. The two processes
exchange JSON Lines: a `RoomAssignment` on the subprocess's standard input, and a `RoomReport` on its standard output.
"""

import asyncio
import sys
import time
from contextlib import suppress

from pydantic import BaseModel

from orcast.common.errors import OrcastError
from orcast.config.sites import Site
from orcast.models.rooms.room_model import RoomModel
from orcast.services.worker.stage_status import StageStatus
from orcast.services.worker.task_manager import TaskManager
from orcast.streams import metrics
from orcast.streams.processors.sites import RoomProcessor

MESSAGE_INTERVAL_SECONDS = 0.25
# The counters that the room stage increments, each with one label.
RELAYED_COUNTERS = {
    "read": metrics.MESSAGES_READ,
    "read_directly": metrics.MESSAGES_READ_DIRECTLY,
    "sent": metrics.MESSAGES_SENT,
    "commit_failures": metrics.COMMIT_FAILURES,
}
_MAX_REPORT_BYTES = 2**24


class RoomStageSettings(BaseModel):
    sites: dict[str, Site]
    room_model: RoomModel


class RoomAssignment(BaseModel):
    """The partitions to process, or None during a rebalance. `settings` is sent at first, and for each new model."""

    partitions: set[int] | None
    settings: RoomStageSettings | None = None


class RoomReport(BaseModel):
    """The stage's status, and each increase in `RELAYED_COUNTERS` since the last report: name, label and amount."""

    status: StageStatus
    counter_increments: list[tuple[str, str, float]]


class RoomSubprocess:
    """Runs `orcast.services.worker.room_stage` with the partitions and the model of `site_manager`."""

    def __init__(self, site_manager: TaskManager) -> None:
        self._site_manager = site_manager
        self._status = StageStatus(name=RoomProcessor.name, assigned_partitions=None, last_progress_at=time.monotonic())

    def get_status(self) -> StageStatus:
        return self._status.model_copy(update={"assigned_partitions": self._site_manager.assigned_partitions})

    async def run_until_exit(self) -> None:
        """Run the subprocess, which exits as soon as this process does.

        Raises:
            OrcastError: The subprocess exited first.
        """
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "orcast.services.worker.room_stage"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            limit=_MAX_REPORT_BYTES,
        )
        assert process.stdin is not None and process.stdout is not None
        sender = asyncio.create_task(self._send_assignments(process.stdin))
        async for line in process.stdout:
            report = RoomReport.model_validate_json(line)
            self._status = report.status
            for name, label, amount in report.counter_increments:
                RELAYED_COUNTERS[name].labels(label).inc(amount)
        sender.cancel()
        raise OrcastError(f"the subprocess that forecasts rooms exited with status {await process.wait()}")

    async def _send_assignments(self, writer: asyncio.StreamWriter) -> None:
        sent_context = None
        with suppress(ConnectionError):  # `run_until_exit` reports the exit
            while True:
                context = self._site_manager.context
                assignment = RoomAssignment(partitions=self._site_manager.assigned_partitions)
                if context is not sent_context:
                    assignment.settings = RoomStageSettings(sites=dict(context.sites), room_model=context.model.habits)
                    sent_context = context
                writer.write(assignment.model_dump_json().encode() + b"\n")
                await writer.drain()
                await asyncio.sleep(MESSAGE_INTERVAL_SECONDS)
