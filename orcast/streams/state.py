"""A partition's durable state, and the interface of the store that holds it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Annotated, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from orcast.common.errors import OrcastError

ClockMode = Literal["wall", "stream"]


class Checkpoint(BaseModel):
    """A partition's position. It is written atomically with the state that it covers.

    Attributes:
        clock: The deployment's clock mode.
        partition_count: The deployment's partition count.
        offsets: The next offset to read, by topic.
        watermarks: The latest watermark in epoch seconds, by input topic or by source case partition.
        now: The processor's clock, in epoch seconds.
        earliest_late_time: On the wall clock, the time from which some case updates must still be republished.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    version: Literal[1] = 1
    clock: ClockMode
    partition_count: Annotated[int, Field(alias="partitions")]
    offsets: dict[str, int] = {}
    watermarks: Annotated[dict[str, float], Field(alias="marks")] = {}
    now: float | None = None
    earliest_late_time: Annotated[float | None, Field(alias="late_from")] = None


def parse_checkpoint(text: str | bytes | None, initial_checkpoint: Checkpoint, location: str, hint: str) -> Checkpoint:
    """Parse a stored checkpoint, or return `initial_checkpoint` if `text` is None.

    Raises:
        OrcastError: It is corrupt, or has another clock mode or partition count. The message has `location` and `hint`.
    """
    if text is None:
        return initial_checkpoint
    try:
        stored = Checkpoint.model_validate_json(text)
    except ValidationError:
        raise OrcastError(f"{location} is corrupt or from a newer release. {hint}") from None
    if (stored.clock, stored.partition_count) != (initial_checkpoint.clock, initial_checkpoint.partition_count):
        raise OrcastError(
            f"{location} is for the {stored.clock} clock and {stored.partition_count} partitions; expected the "
            f"{initial_checkpoint.clock} clock and {initial_checkpoint.partition_count} partitions. {hint}"
        )
    return stored


@dataclass
class StateChanges:
    """Uncommitted changes to entries. An entry is the fields of one case, site or history segment.

    Attributes:
        fields: The values to write, by state key and field name.
        deleted_keys: The entries to delete before `fields` is written.
    """

    fields: dict[str, dict[str, bytes]] = field(default_factory=dict)
    deleted_keys: set[str] = field(default_factory=set)

    def put_field(self, state_key: str, field_name: str, value: bytes) -> None:
        self.fields.setdefault(state_key, {})[field_name] = value

    def delete_entry(self, state_key: str) -> None:
        self.fields.pop(state_key, None)
        self.deleted_keys.add(state_key)


class FencedError(Exception):
    """The store's fencing token is not the one that this owner last wrote.

    Attributes:
        has_other_owner: True if another owner has claimed the partition; false if the store has lost data.
    """

    def __init__(self, *, has_other_owner: bool) -> None:
        super().__init__()
        self.has_other_owner = has_other_owner


class StateStore(Protocol):
    """The checkpoint and entries of one processor's partition. Only the latest owner can write them."""

    async def claim_ownership(self) -> None:
        """Replace the fencing token, so that no earlier owner can write."""

    async def verify_ownership(self) -> None:
        """Check the fencing token without writing.

        Raises:
            FencedError: A write would fail.
        """

    async def load_checkpoint(self, initial_checkpoint: Checkpoint) -> Checkpoint:
        """Return the stored checkpoint, or `initial_checkpoint` if there is none.

        Raises:
            OrcastError: It is corrupt, or its clock mode or partition count differs from `initial_checkpoint`'s.
        """

    async def list_state_keys(self) -> list[str]:
        """Return the key of every entry, in sorted order."""

    def iter_entries(self) -> AsyncIterator[tuple[str, dict[str, bytes]]]:
        """Yield each entry's key and fields, in key order. The fields are empty if the store has lost the entry."""

    async def write_state(self, checkpoint: Checkpoint, changes: StateChanges) -> None:
        """Write `checkpoint` and apply `changes` atomically.

        Raises:
            FencedError: The fencing token did not match, and nothing was written.
        """
