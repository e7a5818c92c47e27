"""Finding, reading and fetching a dataset's files."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from unicodedata import normalize

from filelock import FileLock

from snn_rhythm_recipes.errors import RecipeError

LARGEST_RECORDING = 1 << 30
_SEARCH_DEPTH = 5
_LITTER = (".", "__MACOSX", "~$")


class MissingDataError(RecipeError):
    """The trainer adds the task's expected layout to the message."""


class ContentError(ValueError):
    """A file is intact, but holds something that cannot be used. `reading` adds its name."""


def folded(name: str) -> str:
    """A name without its letter case, and however a system composes its accents."""
    return normalize("NFKC", name).casefold()


def entries(folder: Path, *patterns: str) -> list[Path]:
    """What in `folder` matches a pattern, in any letter case, sorted. Hidden files and systems' litter are left out."""
    names = (entry.name for entry in _visible(folder))
    return [folder / name for name in names if any(fnmatchcase(name.lower(), p.lower()) for p in patterns)]


def subfolders(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _visible(folder) if entry.is_dir()]


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The visible files at any depth. Links are followed, except back up."""
    if (real := folder.resolve()) not in above:
        yield from (folder / entry.name for entry in _visible(folder) if not entry.is_dir())
        for inner in subfolders(folder):
            yield from files_below(inner, (*above, real))


def search(folder: Path, *patterns: str, wanted: Callable[[Path], object] = Path.is_file) -> Path | None:
    """The shallowest `wanted` match in or a little below `folder`. Earlier patterns go first."""
    level = [folder]
    for _ in range(_SEARCH_DEPTH):
        for pattern in patterns:
            matches = [path for parent in level for path in entries(parent, pattern) if wanted(path)]
            if len(matches) > 1:
                raise RecipeError(f"both {matches[0]} and {matches[1]} could be meant; point --data at just one")
            if matches:
                return matches[0]
        level = [path for parent in level for path in subfolders(parent)]
    return None


def find(folder: Path, *patterns: str, wanted: Callable[[Path], object] = Path.is_file) -> Path:
    """As `search`, for something that must be there."""
    path = search(folder, *patterns, wanted=wanted)
    if path is None:
        raise MissingDataError(
            f"there is no {patterns[0]} in {folder}" if folder.is_dir() else f"{folder} is no folder"
        )
    return path


def unwrapped(folder: Path) -> Path:
    """Past folders of its own name, which an archive leaves when it is unpacked into one."""
    inner = [path for path in subfolders(folder) if folded(path.name) == folded(folder.name)]
    return unwrapped(inner[0]) if inner else folder


class Locator:
    """Finds the files that a list names, whatever its slashes and letter case."""

    def __init__(self, *roots: Path) -> None:
        self.roots = roots
        self._listings: dict[Path, dict[str, str]] = {}

    def __call__(self, name: str) -> Path | None:
        relative = Path(name.replace("\\", "/"))
        exact = (root / relative for root in self.roots)
        alike = (self._in_any_case(root / relative) for root in self.roots)
        # Unlike Path's, this test does not raise for a name that no file could have.
        return next((path for paths in (exact, alike) for path in paths if os.path.isfile(path)), None)  # noqa: PTH113

    def _in_any_case(self, path: Path) -> Path:
        if os.path.exists(path) or path.parent == path:  # noqa: PTH110
            return path
        parent = self._in_any_case(path.parent)
        if parent not in self._listings:
            self._listings[parent] = {folded(entry.name): entry.name for entry in _visible(parent)}
        return parent / self._listings[parent].get(folded(path.name), path.name)


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Name the file in whatever goes wrong. Each format's library has exceptions of its own."""
    try:
        yield
    except RecipeError:
        raise
    except ContentError as error:
        raise RecipeError(f"cannot use {path}: {error}") from error
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise RecipeError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:
        raise RecipeError(f"cannot read {path}, which may be truncated or of another kind: {error}") from error


def read_text(path: Path, characters: int = -1) -> str:
    """All of it, or so many `characters`."""
    with reading(path):
        try:
            with path.open(encoding="utf-8-sig") as file:
                return file.read(characters)
        except UnicodeDecodeError:
            raise RecipeError(f"{path} is not UTF-8 text; save it in that encoding (Excel: CSV UTF-8)") from None


def lines(path: Path) -> list[str]:
    """A text file's lines, stripped, without the blank ones."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def fetch(url: str, md5: str, folder: Path, unpack: bool = False, name: str | None = None) -> None:
    """Download a file unless it is there and intact. An archive can be unpacked into `folder`.

    Of several processes that ask at once, one does the work and the others wait for it.
    """
    import pooch

    name = name or url.rpartition("/")[2]
    unpacker = (pooch.Unzip if name.endswith(".zip") else pooch.Untar)(extract_dir=".") if unpack else None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".download-lock"):
            # Unpacking passes over the files that exist, so it would keep one that it was stopped in.
            unfinished, is_new = folder / f".unpacking-{name}", not (folder / name).exists()
            action = "download" if is_new or unfinished.exists() else "fetch"
            unfinished.touch()
            path = pooch.retrieve(url, f"md5:{md5}", name, folder, progressbar=True)
            if unpacker:
                unpacker(path, action, None)
            unfinished.unlink()
    except (OSError, ValueError) as error:
        raise RecipeError(f"could not download {url}: {error}") from error


def _visible(folder: Path) -> list[os.DirEntry]:
    if not os.path.isdir(folder):  # noqa: PTH112
        return []
    with reading(folder), os.scandir(folder) as found:
        visible = [entry for entry in found if not entry.name.startswith(_LITTER)]
    return sorted(visible, key=lambda entry: entry.name)
