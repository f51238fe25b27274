"""The multi-branch network, which fuses a tabular and a text branch and has one member per fold, and its inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from orcast.common.arrays import FloatArray, IndexArray
from orcast.models.preop.feature_matrix import TYPICAL_MINUTES, FeatureEncoder, FeatureMatrix
from orcast.models.storage.serialization import StoredArray, StoredComponent

MAX_LABELS = 2_000
MAX_WORDS = 8_000
TEXT_GAIN = 4  # scales text vectors to the magnitude of the other inputs
TEXT_WIDTH = 64
MAX_TEXT_ROWS = 10_000


@dataclass(frozen=True, slots=True)
class NetworkInputs:
    """Network inputs. `labels` are embedded and summed; `numbers` also have a skip connection to the outputs."""

    labels: csr_array
    numbers: FloatArray
    text: FloatArray

    def __getitem__(self, rows: Any) -> "NetworkInputs":
        return NetworkInputs(self.labels[rows], self.numbers[rows], self.text[rows])


def forward(weights: Mapping[str, Any], embedded: Any, numbers: Any, text: Any, activate: Callable[[Any], Any]) -> Any:
    """Return outputs with shape (members, rows, outputs), for either torch tensors or NumPy arrays."""

    def apply_layer(name: str, inputs: Any) -> Any:
        return inputs @ weights[name] + weights[f"{name} bias"]

    tabular = activate(apply_layer("numbers", numbers) + apply_layer("embedded", embedded))
    tabular = activate(apply_layer("tabular 2", tabular))
    fused = apply_layer("fuse tabular", tabular)
    if text.shape[-1]:
        text = activate(apply_layer("text 1", text))
        text = activate(apply_layer("text 2", text))
        fused = fused + apply_layer("fuse text", text)
    return apply_layer("out", activate(fused)) + apply_layer("straight", numbers)


class MultiBranchNetwork(StoredComponent):
    """Trained weights by layer name. The first axis of each is the member."""

    weights: dict[str, StoredArray]

    @cached_property
    def _float64_weights(self) -> dict[str, FloatArray]:
        return {name: weight.astype(float) for name, weight in self.weights.items()}

    def predict(self, inputs: NetworkInputs) -> FloatArray:
        """Return outputs with shape (rows, members, outputs)."""
        embedded = np.stack([inputs.labels @ embeddings for embeddings in self._float64_weights["embeddings"]])
        outputs: FloatArray = forward(
            self._float64_weights, embedded, inputs.numbers, inputs.text, lambda x: np.maximum(x, 0, out=x)
        )
        return outputs.swapaxes(0, 1)


class InputProjection(StoredComponent):
    """Converts a `FeatureMatrix` to `NetworkInputs`.

    `projection` encodes text by latent semantic analysis of the site's words and character n-grams.
    """

    label_columns: Annotated[StoredArray, Field(alias="labels")]  # the terms to embed
    word_columns: Annotated[StoredArray, Field(alias="words")]  # the terms to project
    projection: StoredArray

    @classmethod
    def fit(cls, feature_encoder: FeatureEncoder, matrix: FeatureMatrix, seed: int) -> "InputProjection":
        from sklearn.utils.extmath import randomized_svd

        def select_shared_columns(*views: str) -> IndexArray:
            # The columns are in descending order of frequency.
            return np.flatnonzero(feature_encoder.mask_views(*views) & (feature_encoder.patient_counts > 1))

        word_columns = select_shared_columns("word", "gram")[:MAX_WORDS]
        texts = matrix.terms[:MAX_TEXT_ROWS][:, word_columns]
        projection = np.zeros((len(word_columns), 0))
        if width := min(TEXT_WIDTH, *texts.shape):
            _, _, components = randomized_svd(texts, width, n_iter=3, random_state=seed)
            projection = TEXT_GAIN * components.T
        label_columns = select_shared_columns("whole", "part", "count", "label")[:MAX_LABELS]
        return cls(label_columns=label_columns, word_columns=word_columns, projection=projection.astype(np.float32))

    def transform(self, matrix: FeatureMatrix, embeddings: FloatArray | None) -> NetworkInputs:
        """Project `matrix`, appending the pretrained `embeddings`, if any, to the text inputs."""
        text = matrix.terms[:, self.word_columns] @ self.projection
        if embeddings is not None:
            text = np.hstack([text, TEXT_GAIN * embeddings])
        # The factors set the initial influence of each kind of input.
        scores = 0.3 * matrix.numbers
        anchors = 2 * np.log(matrix.anchors / TYPICAL_MINUTES)
        missingness = (1 - matrix.coverage) / 2
        numbers = np.hstack([scores, anchors, missingness])
        return NetworkInputs(matrix.terms[:, self.label_columns], np.nan_to_num(numbers), text)
