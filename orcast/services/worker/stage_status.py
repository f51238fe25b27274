"""The progress of one of a worker's stages, for its probes, metrics and heartbeat."""

from typing import Protocol

from pydantic import BaseModel, ConfigDict


class TaskStatus(BaseModel):
    """The progress of one partition. `last_tick_at` is on the monotonic clock, which all processes share."""

    partition: int
    lag: int
    lag_seconds: float
    is_caught_up: bool
    last_tick_at: float
    entry_count: int
    stale_feeds: dict[str, bool]


class StageStatus(BaseModel):
    """The progress of one processor's tasks. `assigned_partitions` is None during a rebalance."""

    model_config = ConfigDict(frozen=True)

    name: str
    assigned_partitions: set[int] | None
    last_progress_at: float
    tasks: list[TaskStatus] = []

    @property
    def is_caught_up(self) -> bool:
        caught_up_partitions = {task.partition for task in self.tasks if task.is_caught_up}
        return self.assigned_partitions is not None and self.assigned_partitions <= caught_up_partitions


class Stage(Protocol):
    def get_status(self) -> StageStatus:
        """Return the current progress. It can be called from any thread."""
