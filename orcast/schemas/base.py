"""Types and pydantic configuration that schemas share."""

from datetime import UTC, datetime
from typing import Annotated

from pydantic import AwareDatetime, ConfigDict, Field

# For stored types whose keys are field aliases. Every `TypeAdapter` that contains the type then writes those keys.
STORED_BY_ALIAS = ConfigDict(validate_by_name=True, serialize_by_alias=True)

Instant = Annotated[AwareDatetime, Field(gt=datetime(1800, 1, 1, tzinfo=UTC), lt=datetime(2400, 1, 1, tzinfo=UTC))]
