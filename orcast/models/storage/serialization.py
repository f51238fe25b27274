"""A pydantic base class for fitted components: fields are stored as JSON, and arrays as safetensors."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo
from safetensors import SafetensorError
from safetensors.numpy import load_file, save
from scipy.sparse import csr_array

from orcast.common.errors import OrcastError

COMPONENT_VERSION = 1


def _serialize_array(array: NDArray[Any], info: SerializationInfo[dict[str, Any]]) -> str:
    """Add `array` to the serialization context for the safetensors file, and return its key for the JSON."""
    name = str(len(info.context))
    info.context[name] = np.ascontiguousarray(array)
    return name


def _deserialize_array(value: Any, info: ValidationInfo[Any]) -> Any:
    return value if isinstance(value, np.ndarray) else info.context[value]


def _serialize_sparse(matrix: csr_array, info: SerializationInfo[dict[str, Any]]) -> list[Any]:
    return [*(_serialize_array(part, info) for part in (matrix.data, matrix.indices, matrix.indptr)), matrix.shape]


def _deserialize_sparse(value: Any, info: ValidationInfo[Any]) -> csr_array:
    if isinstance(value, csr_array):
        return value
    *parts, shape = value
    matrix = csr_array(tuple(_deserialize_array(part, info) for part in parts), shape=tuple(shape))
    matrix.check_format()
    return matrix


StoredArray = Annotated[NDArray[Any], PlainValidator(_deserialize_array), PlainSerializer(_serialize_array)]
StoredSparseArray = Annotated[csr_array, PlainValidator(_deserialize_sparse), PlainSerializer(_serialize_sparse)]


class StoredComponent(BaseModel):
    """An immutable fitted component, possibly nested, stored as a JSON and a safetensors file with one stem.

    Fields are stored under their aliases. Model ids hash these bytes, so an alias must never change.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", arbitrary_types_allowed=True, validate_by_name=True, serialize_by_alias=True
    )

    def serialize(self) -> tuple[bytes, bytes]:
        """Return the contents of the JSON file and of the safetensors file."""
        arrays: dict[str, NDArray[Any]] = {}
        fields = self.model_dump(mode="json", context=arrays)
        return json.dumps({"version": COMPONENT_VERSION, **fields}).encode(), save(arrays)

    def save(self, stem: Path) -> None:
        fields, arrays = self.serialize()
        stem.parent.mkdir(parents=True, exist_ok=True)
        stem.with_suffix(".json").write_bytes(fields)
        stem.with_suffix(".safetensors").write_bytes(arrays)

    @classmethod
    def load(cls, stem: Path) -> Self:
        """Load the component from `stem`.json and `stem`.safetensors.

        Raises:
            OrcastError: A file is missing, corrupt or from a newer release.
        """
        try:
            fields = dict(json.loads(stem.with_suffix(".json").read_bytes()))
            if fields.pop("version") != COMPONENT_VERSION:
                raise OrcastError(f"{stem.parent} was written by a newer release of orcast; upgrade orcast")
            return cls.model_validate(fields, context=load_file(stem.with_suffix(".safetensors")))
        except (ValueError, LookupError, TypeError, SafetensorError, FileNotFoundError):
            raise OrcastError(f"{stem}.json or {stem.name}.safetensors is missing or corrupt") from None
