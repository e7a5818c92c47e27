"""The two reasons for which a recording ends: code that cannot be guarded, and a fault of the compiler's own."""

import sys
import sysconfig
import traceback
import types
from pathlib import Path

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OWN_PACKAGES = ("snn_rhythm", "snn_rhythm_adapters")


class Refusal(Exception):
    """Says why a call cannot be fused.

    Args:
        reason: What the call does, as a clause.
        remedy: What the user can do about it, as a sentence.
        line: The user's file and line. By default it is the one that is running.
    """

    is_own_fault = False

    def __init__(self, reason: str, remedy: str = "", line: str | None = None) -> None:
        line = users_line() if line is None else line
        super().__init__(f"{reason} ({line})" if line else reason)
        self.remedy = remedy

    def within(self, part: str) -> "Refusal":
        """Return the same refusal, with the part of the model in which it arose."""
        return self if self.is_own_fault else Refusal(f"in {part}, {self}", self.remedy, "")

    def detached(self) -> "Refusal":
        """Return it without its traceback, whose frames would keep the call's tensors alive."""
        self.__traceback__ = self.__cause__ = self.__context__ = None
        return self

    @staticmethod
    def of(error: Exception) -> "Refusal":
        """Return `error` if it is a refusal. Any other exception in the compiler is a fault of its own."""
        return error if isinstance(error, Refusal) else Fault(f"the compiler failed with {error!r}{_origin(error)}")


class Fault(Refusal):
    """The compiler has failed on code that it is meant to support."""

    is_own_fault = True

    def __init__(self, reason: str) -> None:
        super().__init__(reason, "This is a fault in snn_rhythm. Your results are right; please report it.", "")


def _origin(error: Exception) -> str:
    frames = [each for each in traceback.extract_tb(error.__traceback__) if _OWN_PACKAGES[0] in each.filename]
    return f" in {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""


def users_line() -> str:
    """Return the innermost file and line that belongs neither to this library nor to an installed one."""
    frame = users_frame()[0]
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def users_frame() -> tuple[types.FrameType | None, int]:
    """Return the frame of that line, and its `stacklevel` for a warning that the caller gives."""
    frame: types.FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None:
        name, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _OWN_PACKAGES and not name.startswith((*_LIBRARY_FOLDERS, "<frozen")):
            break
        frame, level = frame.f_back, level + 1
    return frame, level
