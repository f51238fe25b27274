"""The profile of a model's training data, and warnings for input bookings that differ from it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from orcast.config.import_config import ImportConfig, normalize_heading
from orcast.models.codes.terms import normalize_text
from orcast.models.preop.features import ATTRIBUTE_PREFIX, NOTE_ATTRIBUTE_PREFIX, STAFF_FIELDS, extract_features
from orcast.models.preop.pipeline import PreopPipeline
from orcast.schemas.records import CaseRecord

_FILE_NAME = "intake.json"
_ROOM_ATTRIBUTE = f"{ATTRIBUTE_PREFIX}room"
_MAX_SAMPLED_BOOKINGS = 2_000
_MIN_REQUIRED_FILL_RATE = 0.5  # a field is required if its fill rate in training is at least this
_MIN_RELATIVE_FILL_RATE = 0.25  # a required field is missing below this multiple of its training fill rate


class TrainingDataProfile(BaseModel):
    """The training table's import settings and each field's fill rate. Models of release 0.1.0 store neither."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    version: Literal[1] = 1
    import_config: Annotated[ImportConfig, Field(alias="recipe")] = ImportConfig()
    fill_rates: Annotated[dict[str, float], Field(alias="filled")] = Field(default_factory=dict)

    @classmethod
    def from_bookings(
        cls, bookings: Sequence[CaseRecord], import_config: ImportConfig, pipeline: PreopPipeline
    ) -> "TrainingDataProfile":
        fill_rates = _compute_fill_rates(bookings)
        return cls(
            import_config=import_config,
            fill_rates={name: round(fill_rates.get(name, 0), 3) for name in _list_booking_fields(pipeline)},
        )

    def save(self, directory: Path) -> None:
        (directory / _FILE_NAME).write_text(self.model_dump_json(indent=2), encoding="utf-8")

    @classmethod
    def load(cls, directory: Path) -> "TrainingDataProfile":
        return (
            cls.model_validate_json((directory / _FILE_NAME).read_bytes())
            if (directory / _FILE_NAME).exists()
            else cls()
        )


@dataclass(frozen=True)
class InputRequirements:
    """The model components needed to read and check its input. Loading them does not import PyTorch."""

    pipeline: PreopPipeline
    data_profile: TrainingDataProfile

    @classmethod
    def load(cls, directory: Path) -> "InputRequirements":
        return cls(PreopPipeline.load(directory / "preop" / "preop"), TrainingDataProfile.load(directory))

    def build_import_config(self) -> ImportConfig:
        """Return the stored import settings, extended with the attributes that the model reads."""
        roles = [name for name in self.pipeline.feature_encoder.fields if name.startswith(ATTRIBUTE_PREFIX)]
        attributes = {normalize_heading(role.removeprefix(ATTRIBUTE_PREFIX)): role for role in roles}
        return self.data_profile.import_config.model_copy(update={"attributes": attributes})

    def is_known_staff(self, role: str, name: str) -> bool:
        return self.pipeline.staff_experience.has_person(role, normalize_text(name))

    def check_bookings(self, bookings: Sequence[CaseRecord]) -> list[str]:
        """Return warnings about required fields that `bookings` lack, and about staff unknown to the model."""
        if not bookings:
            return []
        return [*self._check_missing_fields(bookings), *self._check_unknown_staff(bookings)]

    def _check_missing_fields(self, bookings: Sequence[CaseRecord]) -> list[str]:
        fill_rates = _compute_fill_rates(bookings)
        missing_fields = []
        for name in _list_booking_fields(self.pipeline):
            training_fill_rate = self.data_profile.fill_rates.get(name, 1.0)
            if (
                training_fill_rate >= _MIN_REQUIRED_FILL_RATE
                and fill_rates.get(name, 0) < _MIN_RELATIVE_FILL_RATE * training_fill_rate
            ):
                missing_fields.append(name)
        if not missing_fields:
            return []
        return [
            f"Warning: the model relies on fields that are missing from all or most of these cases: "
            f"{', '.join(missing_fields)}. Its predictions are less accurate without them."
        ]

    def _check_unknown_staff(self, bookings: Sequence[CaseRecord]) -> list[str]:
        warnings = []
        for role in STAFF_FIELDS:
            people = {getattr(booking, role) for booking in bookings} - {None, ""}
            unknown_count = sum(1 for person in people if not self.is_known_staff(role, person))
            if role in self.pipeline.feature_encoder.field_indices and unknown_count > len(people) / 2:
                warnings.append(
                    f"Warning: the model does not know {unknown_count:,} of the {len(people):,} {role}s in these "
                    "cases, and treats them as new staff. Use the same ids or names as in the training data; "
                    "names also require the same pseudonym key."
                )
        return warnings


def _list_booking_fields(pipeline: PreopPipeline) -> list[str]:
    """List the booking fields that `pipeline` reads directly, excluding derived features."""
    fields = {_get_field_name(feature_name) for feature_name in pipeline.feature_encoder.fields}
    input_fields = (name for name in fields if name.startswith(ATTRIBUTE_PREFIX) or name in CaseRecord.model_fields)
    return sorted(
        name for name in input_fields if name != _ROOM_ATTRIBUTE and not name.startswith(NOTE_ATTRIBUTE_PREFIX)
    )


def _compute_fill_rates(bookings: Sequence[CaseRecord]) -> dict[str, float]:
    sample = bookings[:: 1 + len(bookings) // _MAX_SAMPLED_BOOKINGS]
    counts = Counter(name for booking in sample for name in set(map(_get_field_name, extract_features(booking))))
    return {name: count / len(sample) for name, count in counts.items()}


def _get_field_name(feature_name: str) -> str:
    """Return the source field of `feature_name`: `scheduled_start` for `scheduled_start.hour`."""
    return feature_name if feature_name.startswith(ATTRIBUTE_PREFIX) else feature_name.partition(".")[0]
