"""A progress bar for work that may be long."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def progress(items: Iterable[Item], doing: str, unit: str = "sample") -> Iterable[Item]:
    """Shown only if the work takes more than a second."""
    return tqdm(items, doing, unit=unit, delay=1, mininterval=0.5, leave=False)
