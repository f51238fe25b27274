"""The Redis state store, with a fencing token that lets only a partition's latest owner write."""

import uuid
from collections.abc import AsyncIterator

from redis.asyncio import Redis

from orcast.streams.state import Checkpoint, FencedError, StateChanges, parse_checkpoint

_ENTRIES_PER_PIPELINE = 100

_SUCCESS_REPLY = [1]  # on a token mismatch the script returns [0, the stored token]
_WRITE_SCRIPT = """
local checkpoint_key, index_key = KEYS[1], KEYS[2]
local expected_token, next_token, checkpoint, entry_prefix, delete_count = unpack(ARGV, 1, 5)

local token = redis.call('HGET', checkpoint_key, 'token')
if token ~= expected_token then
  return {0, token}
end
redis.call('HSET', checkpoint_key, 'token', next_token, 'checkpoint', checkpoint)

-- The next `delete_count` arguments are the state keys to delete.
local first_delete = 6
local first_put = first_delete + tonumber(delete_count)
for i = first_delete, first_put - 1 do
  redis.call('UNLINK', entry_prefix .. ARGV[i])
  redis.call('SREM', index_key, ARGV[i])
end

-- The remaining arguments are (state key, field, value) triples.
for i = first_put, #ARGV, 3 do
  local state_key, field, value = ARGV[i], ARGV[i + 1], ARGV[i + 2]
  local is_new_field = redis.call('HSET', entry_prefix .. state_key, field, value) == 1
  if is_new_field then
    redis.call('SADD', index_key, state_key)
  end
end
return {1}
"""


class RedisStateStore:
    """The `StateStore` for Redis: a checkpoint hash, a set of state keys, and a hash for each entry.

    The checkpoint hash also holds the fencing token. A write succeeds only if the token is the one that this instance
    last wrote. The token includes a write count, so that a restored older snapshot of this owner's state is detected
    too.

    Args:
        redis: The client.
        prefix: The deployment's prefix.
        processor_name: The `name` of the processor.
        partition: The partition number.
    """

    def __init__(self, redis: Redis, prefix: str, processor_name: str, partition: int) -> None:
        self._redis = redis
        self._write_script = redis.register_script(_WRITE_SCRIPT)

        key_prefix = f"{prefix}:{processor_name}:{partition}"
        self._checkpoint_key = f"{key_prefix}:checkpoint"
        self._index_key = f"{key_prefix}:members"
        self._entry_key_prefix = f"{key_prefix}:member:"

        self._owner_id = uuid.uuid4().hex
        self._write_count = 0

    @property
    def _token(self) -> str:
        return f"{self._owner_id}:{self._write_count}"

    async def claim_ownership(self) -> None:
        await self._redis.hset(self._checkpoint_key, "token", self._token)

    async def load_checkpoint(self, initial_checkpoint: Checkpoint) -> Checkpoint:
        checkpoint_json = await self._redis.hget(self._checkpoint_key, "checkpoint")
        hint = "Use another ORCAST_PREFIX, or see docs/guides/operations.md"
        return parse_checkpoint(checkpoint_json, initial_checkpoint, f"{self._checkpoint_key} in Redis", hint)

    async def iter_entries(self) -> AsyncIterator[tuple[str, dict[str, bytes]]]:
        state_keys = await self.list_state_keys()
        for batch_start in range(0, len(state_keys), _ENTRIES_PER_PIPELINE):
            batch_keys = state_keys[batch_start : batch_start + _ENTRIES_PER_PIPELINE]
            pipeline = self._redis.pipeline(transaction=False)
            for state_key in batch_keys:
                pipeline.hgetall(self._entry_key_prefix + state_key)
            for state_key, fields in zip(batch_keys, await pipeline.execute(), strict=True):
                yield state_key, {field_name.decode(): value for field_name, value in fields.items()}

    async def list_state_keys(self) -> list[str]:
        return sorted(_decode_reply(name) for name in await self._redis.smembers(self._index_key))

    async def verify_ownership(self) -> None:
        token = await self._redis.hget(self._checkpoint_key, "token")
        if _decode_reply(token) != self._token:
            raise self._build_fenced_error(token)

    async def write_state(self, checkpoint: Checkpoint, changes: StateChanges) -> None:
        expected_token = self._token
        self._write_count += 1
        arguments: list[str | bytes | int] = [
            expected_token,
            self._token,
            checkpoint.model_dump_json(),
            self._entry_key_prefix,
            len(changes.deleted_keys),
            *changes.deleted_keys,
        ]
        for state_key, fields in changes.fields.items():
            for field_name, value in fields.items():
                arguments.extend((state_key, field_name, value))
        reply = await self._write_script([self._checkpoint_key, self._index_key], arguments)
        if reply != _SUCCESS_REPLY:
            _, stored_token = reply
            raise self._build_fenced_error(stored_token)

    def _build_fenced_error(self, stored_token: bytes | str | None) -> FencedError:
        if stored_token is None:
            return FencedError(has_other_owner=False)
        return FencedError(has_other_owner=not _decode_reply(stored_token).startswith(self._owner_id))


def _decode_reply(reply: bytes | str | None) -> str:
    if reply is None:
        return ""
    return reply.decode() if isinstance(reply, bytes) else reply
