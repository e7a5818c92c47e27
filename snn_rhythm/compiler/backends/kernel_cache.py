"""Generated kernels live in files, because Numba's and Triton's own caches, and tracebacks, need their source.

Each has a folder. A checksum of what the compiler has put there seals it, and a folder that fails it is made anew.
"""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import platformdirs

MOST_BYTES = 256 << 20
"""Past this size, the kernels that were used longest ago are deleted."""

_PREFIX = "snn_rhythm_kernel_"
_lock = threading.RLock()
_compiled: dict[str, Any] = {}


def compiled(source: str, helpers: tuple[Path, ...], build: Callable[[ModuleType, bool], Any]) -> Any:
    """Return `build(module, may_cache)` for the module `source`, which is built anew only if it or a helper changes."""
    with _lock:
        if source not in _compiled:
            name = _PREFIX + hashlib.sha256(source.encode() + _contents(helpers)).hexdigest()[:24]
            root = Path(os.environ.get("SNN_RHYTHM_CACHE") or platformdirs.user_cache_dir("snn_rhythm"))
            try:
                _compiled[source] = _built_in(root / name, source, build)
            except Exception:  # The cache is full, read-only or being changed. A fault of the kernel's own recurs.
                _compiled[source] = build(_imported(_private_folder() / name, source), False)
        return _compiled[source]


def _built_in(folder: Path, source: str, build: Callable[[ModuleType, bool], Any]) -> Any:
    seal = folder / "seal"
    is_intact = seal.is_file() and seal.read_bytes() == _checksum(folder)
    if not is_intact:
        shutil.rmtree(folder / "__pycache__", ignore_errors=True)
    result = build(_imported(folder, source), True)
    if not is_intact or seal.read_bytes() != _checksum(folder):
        _write(seal, _checksum(folder))
        _prune(folder.parent)
    with contextlib.suppress(OSError):
        os.utime(folder)
    return result


def _checksum(folder: Path) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("__pycache__/*.nb?")))).digest()


@functools.cache
def _contents(helpers: tuple[Path, ...]) -> bytes:
    return b"".join(helper.read_bytes() for helper in helpers)


def _imported(folder: Path, source: str) -> ModuleType:
    path = folder / "kernel.py"
    # An intact file is left alone, since Numba judges its cache by the file's age.
    if not path.is_file() or path.read_bytes() != source.encode():
        _write(path, source.encode())
    spec = spec_from_file_location(folder.name, path)
    assert spec is not None
    module = sys.modules[folder.name] = module_from_spec(spec)
    exec(compile(source, path, "exec"), vars(module))  # From memory, so that no stale bytecode is read.
    return module


def _write(path: Path, content: bytes) -> None:
    path.parent.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    path.parent.mkdir(exist_ok=True, mode=0o700)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        draft.write(content)
    Path(draft.name).replace(path)


@functools.cache
def _prune(root: Path) -> None:
    """Delete the oldest kernels. This runs once per process, when it first adds to the cache."""
    with contextlib.suppress(OSError):  # Another process may be pruning too.
        folders = sorted(
            (path for path in root.glob(f"{_PREFIX}*") if path.is_dir()), key=os.path.getmtime, reverse=True
        )
        total = 0
        for folder in folders:
            total += sum(path.stat().st_size for path in folder.rglob("*"))
            if total > MOST_BYTES and folder is not folders[0]:
                shutil.rmtree(folder)


@functools.cache
def _private_folder() -> Path:
    folder, owner = tempfile.mkdtemp(prefix="snn_rhythm_"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return Path(folder)
