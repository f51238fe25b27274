"""Backward-compatibility check between two OpenAPI documents."""

from collections.abc import Iterator

# String values under these keys are documentation, and may change between releases.
DOCUMENTATION_KEYS = {"description", "summary", "title", "version"}


def find_removals(released, current, location="") -> Iterator[str]:
    """Yield the location of each value in `released` that `current` has removed or changed. Additions are allowed."""
    if isinstance(released, dict) and isinstance(current, dict):
        for key, value in released.items():
            if key in DOCUMENTATION_KEYS and isinstance(value, str):
                continue
            if key in current:
                yield from find_removals(value, current[key], f"{location}/{key}")
            else:
                yield f"{location}/{key}"
    elif isinstance(released, list) and isinstance(current, list):
        for index, value in enumerate(released):
            if all(any(find_removals(value, candidate, location)) for candidate in current):
                yield f"{location}/{index}"
    elif released != current:
        yield location
