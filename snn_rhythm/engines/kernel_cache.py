"""Generated kernels live in files, because Numba's and Triton's own caches, and tracebacks, need their source."""

import atexit
import functools
import hashlib
import os
import shutil
import sys
import tempfile
import threading
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

import platformdirs

_lock = threading.Lock()


def load(source: str, helpers: tuple[ModuleType, ...]) -> ModuleType:
    """Import `source`, which calls into `helpers`. A change to either gives a new file, and so a new compilation."""
    content = source.encode() + b"".join(Path(str(helper.__file__)).read_bytes() for helper in helpers)
    name = f"snn_rhythm_kernel_{hashlib.sha256(content).hexdigest()[:24]}"
    with _lock:
        if name not in sys.modules:
            folder = Path(os.environ.get("SNN_RHYTHM_CACHE") or platformdirs.user_cache_dir("snn_rhythm"))
            try:
                path = _write(folder / f"{name}.py", source)
            except OSError:
                path = _write(_private_folder() / f"{name}.py", source)
            spec = spec_from_file_location(name, path)
            assert spec is not None and spec.loader is not None
            module = module_from_spec(spec)
            spec.loader.exec_module(module)
            sys.modules[name] = module
        return sys.modules[name]


def _write(path: Path, source: str) -> Path:
    # An intact file is left alone, since Numba judges its cache by the file's age.
    if not path.is_file() or path.read_bytes() != source.encode():
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(source.encode())
        Path(draft.name).replace(path)
    return path


@functools.cache
def _private_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="snn_rhythm_")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
