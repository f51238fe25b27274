"""Progress bars for long loops."""

from collections.abc import Collection, Iterable
from typing import TypeVar

from tqdm import tqdm

_Step = TypeVar("_Step")

_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {remaining} left"


def track_progress(steps: Collection[_Step], description: str) -> Iterable[_Step]:
    """Iterate over `steps` of similar cost. On a terminal, show a bar labelled `description` after two seconds."""
    progress_bar: Iterable[_Step] = tqdm(steps, description, bar_format=_BAR_FORMAT, delay=2, leave=False, disable=None)
    return progress_bar
