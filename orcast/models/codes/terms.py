"""Language-independent tokenization and hashing. Models store the hash of a term, never the term."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from hashlib import blake2b
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

# Texts are truncated so that a long note does not slow down a forecast.
MAX_TEXT_LENGTH = 2_000
# The minimum number of patients who must share a note's word for it to be kept.
MIN_PATIENTS = 5
# Booking texts repeat often, so their tokenization is cached.
TEXT_CACHE_SIZE = 2**13

_WORD_PATTERN = re.compile(r"\d+(?:\.\d+)?|[^\W\d_]+|[<>]")
_ACCENT_PATTERN = re.compile("[\u0300-\u036f]")


@lru_cache(maxsize=2**10)
def normalize_text(text: str) -> str:
    """Truncate `text` to `MAX_TEXT_LENGTH`, fold its case, and remove accents and repeated whitespace."""
    unaccented = (
        text[:MAX_TEXT_LENGTH]
        if text.isascii()
        else _ACCENT_PATTERN.sub("", unicodedata.normalize("NFKD", text[:MAX_TEXT_LENGTH]))
    )
    return " ".join(unaccented.casefold().split())


def tokenize_text(text: str) -> list[str]:
    return _WORD_PATTERN.findall(normalize_text(text))


def extract_ngrams(tokens: Iterable[str], *sizes: int) -> list[str]:
    """Return the character n-grams of `tokens`, which match across misspellings, compounds and unspaced scripts."""
    return list(chain.from_iterable(_extract_token_ngrams(token, sizes) for token in tokens))


@lru_cache(maxsize=TEXT_CACHE_SIZE)
def _extract_token_ngrams(token: str, sizes: tuple[int, ...]) -> list[str]:
    padded_token = f" {token} "
    return [
        padded_token[start : start + size] for size in sizes for start in range(max(len(padded_token) - size, 0) + 1)
    ]


@lru_cache(maxsize=2**16)
def hash_term(term: str) -> int:
    return int.from_bytes(blake2b(term.encode(errors="replace"), digest_size=7).digest())


def build_incidence_matrix(rows: Sequence[Sequence[int]], column_count: int) -> csr_array:
    """Return a sparse matrix with a one in each column that `rows` lists."""
    row_offsets = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    columns = np.fromiter(chain.from_iterable(rows), np.int32, row_offsets[-1])
    return csr_array((np.ones(len(columns), np.int8), columns, row_offsets), shape=(len(rows), column_count))


def index_term_hashes(hashes: NDArray[np.int64]) -> dict[int, int]:
    return {term: column for column, term in enumerate(hashes.tolist())}
