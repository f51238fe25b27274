"""An optional pretrained sentence encoder. A model that uses one stores its own copy."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import numpy as np

from orcast.common.arrays import FloatArray
from orcast.common.errors import OrcastError
from orcast.models.preop.features import NOTE_ATTRIBUTE_PREFIX, BookingFeatures

MAX_TOKENS = 96


class SentenceEncoder:
    """Embeds a booking's text with a sentence-transformers model on the CPU."""

    def __init__(self, name: str) -> None:
        """Load the model `name`: a Hugging Face Hub id or a directory.

        Raises:
            OrcastError: The `encoder` extra is not installed, or the model fails to load.
        """
        try:
            from sentence_transformers import SentenceTransformer

            logging = import_module("transformers.utils.logging")
        except ImportError:
            raise OrcastError(
                "a pretrained encoder requires the encoder extra: pip install 'orcast[encoder]'"
            ) from None
        logging.disable_progress_bar()
        try:
            self._model = SentenceTransformer(name, device="cpu", model_kwargs={"use_safetensors": True})
        except (OSError, ValueError) as error:
            raise OrcastError(f"failed to load encoder={name!r}: {str(error).splitlines()[0]}") from None
        # In single precision, an embedding would depend on the other sentences in its batch.
        self._model.double()
        self._model.max_seq_length = MAX_TOKENS

    def embed_bookings(self, rows: Sequence[BookingFeatures]) -> FloatArray:
        """Embed each row's procedure, diagnosis and note attributes as one sentence. A row with none is all zeros."""
        sentences = [_build_sentence(features) for features in rows]
        distinct = sorted(set(sentences))
        vectors = self._model.encode(
            distinct, normalize_embeddings=True, convert_to_tensor=True, show_progress_bar=False
        )
        vector_by_sentence = dict(zip(distinct, vectors.numpy(), strict=True))
        if "" in vector_by_sentence:
            vector_by_sentence[""] = np.zeros_like(vector_by_sentence[""])
        return np.array([vector_by_sentence[sentence] for sentence in sentences])

    def save(self, directory: Path) -> None:
        self._model.float().save(str(directory), create_model_card=False)
        self._model.double()


def _build_sentence(features: BookingFeatures) -> str:
    names = ["procedure", "diagnosis", *(name for name in features if name.startswith(NOTE_ATTRIBUTE_PREFIX))]
    return "; ".join(text for name in names if isinstance(text := features.get(name), str))
