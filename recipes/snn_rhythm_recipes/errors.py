"""Failures that the user can mend, which the command line reports without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class RecipeError(Exception):
    """Bad settings, data or run folder. The message names the cause."""


class DivergedError(RecipeError):
    """The loss or a weight is no longer finite."""


def unknown(kind: str, name: str, known: list[str]) -> str:
    """A message for a name that is not among `known`, with the nearest one."""
    close = get_close_matches(name, known, n=1)
    return f"unknown {kind} {name!r}; " + (
        f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
    )


@contextmanager
def naming_missing_extra(extra: str = "recipes", purpose: str = "") -> Iterator[None]:
    """Turn a failed import into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise RecipeError(
            f'{error.name} is needed{purpose}, and is not installed. Run: pip install "snn-rhythm[{extra}]"'
        ) from error
