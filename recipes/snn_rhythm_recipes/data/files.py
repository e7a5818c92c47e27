"""Finding, reading and fetching a dataset's files."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from snn_rhythm_recipes.errors import RecipeError

_SEARCH_DEPTH = 3


class MissingDataError(RecipeError):
    """The trainer adds the task's expected layout to the message."""


def entries(folder: Path, *patterns: str) -> list[Path]:
    """What in `folder` matches a pattern, in any letter case, sorted. Hidden files and macOS's litter are left out."""
    visible = (path for path in folder.glob("*") if not path.name.startswith((".", "__MACOSX")))
    return sorted(path for path in visible if any(fnmatchcase(path.name.lower(), p.lower()) for p in patterns))


def search(folder: Path, *patterns: str) -> Path | None:
    """The shallowest match in or a little below `folder`. Earlier patterns go first."""
    level = [folder]
    for _ in range(_SEARCH_DEPTH):
        for pattern in patterns:
            matches = [path for parent in level for path in entries(parent, pattern)]
            if len(matches) > 1:
                raise RecipeError(f"both {matches[0]} and {matches[1]} could be meant; point --data at just one")
            if matches:
                return matches[0]
        level = [path for parent in level for path in entries(parent, "*") if path.is_dir()]
    return None


def find(folder: Path, *patterns: str) -> Path:
    """As `search`, for a file that must be there."""
    path = search(folder, *patterns)
    if path is None:
        raise MissingDataError(
            f"there is no {patterns[0]} in {folder}" if folder.is_dir() else f"{folder} is no folder"
        )
    return path


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever goes wrong. Each format's library has exceptions of its own."""
    try:
        yield
    except RecipeError:
        raise
    except Exception as error:
        raise RecipeError(f"cannot read {path}, which may be truncated or of another kind: {error}") from error


def lines(path: Path) -> list[str]:
    """A text file's lines, stripped, without the blank ones."""
    with reading(path):
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def fetch(url: str, md5: str, folder: Path, unpack: bool = False) -> None:
    """Download a file unless it is there and intact. An archive can be unpacked into `folder`."""
    import pooch

    unpacker = pooch.Untar(extract_dir=".") if unpack else None
    with downloading(url):
        pooch.retrieve(url, f"md5:{md5}", url.rpartition("/")[2], folder, unpacker, progressbar=True)


@contextmanager
def downloading(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        raise RecipeError(f"could not download {what}: {error}") from error
