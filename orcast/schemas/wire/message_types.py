"""The serializable message types, their wire names, and the validation that every encoding shares."""

from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from orcast.common.errors import OrcastError, format_validation_error
from orcast.common.limits import MAX_RECORD_BYTES
from orcast.schemas.control import Rejection, Watermark
from orcast.schemas.forecasts import CaseUpdate, Forecast
from orcast.schemas.records import Record
from orcast.schemas.rooms import Alert, Room, RoomAction
from orcast.schemas.staff import Roster, StaffAction, StaffAdvice

AnyMessage = (
    Record
    | Forecast
    | Room
    | Alert
    | Rejection
    | Watermark
    | CaseUpdate
    | RoomAction
    | Roster
    | StaffAction
    | StaffAdvice
)
MESSAGE_TYPES: tuple[type[AnyMessage], ...] = get_args(AnyMessage)


# Released wire names that differ from the class name. A record's name is part of its Avro fingerprint.
_WIRE_NAMES: dict[type[BaseModel], str] = {Watermark: "ClockMark"}


def get_wire_name(model: type[BaseModel]) -> str:
    """Return the Avro record name of `model`, from which its schema's file name and its JSON `kind` are derived."""
    return _WIRE_NAMES.get(model, model.__name__)


def validate_size(data: bytes) -> None:
    """Raise `OrcastError` if `data` exceeds `MAX_RECORD_BYTES`."""
    if len(data) > MAX_RECORD_BYTES:
        raise OrcastError(f"the message is longer than {MAX_RECORD_BYTES:,} bytes")


def validate_message(model: type[AnyMessage], fields: Any) -> AnyMessage:
    """Build a `model` from `fields`, or raise an `OrcastError` that names the invalid field and quotes no value."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise OrcastError(format_validation_error(error)) from None
