"""Identification of the spellings of one room, person or service."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

_TOKEN = re.compile(r"\d+|[^\W\d_]+")


@lru_cache(maxsize=16_384)
def build_name_key(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spacing, punctuation or leading zeros.

    Adjacent numbers stay separate, so that the rooms `1.2` and `12` differ.
    """
    tokens = _TOKEN.findall(unicodedata.normalize("NFKC", name).casefold())
    return "".join(f"{token.lstrip('0')}." if token.isdigit() else token for token in tokens) or name


def find_canonical_names(names: Iterable[str], preferred_names: Iterable[str] = ()) -> dict[str, str]:
    """Map each of `names` to its spelling in `preferred_names`, or else to its most frequent spelling in `names`."""
    names_by_key = {build_name_key(name): name for name in preferred_names}
    return {name: names_by_key.setdefault(build_name_key(name), name) for name, _ in Counter(names).most_common()}
