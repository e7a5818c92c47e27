"""Finds where in the user's code a recorded call was made."""

import sys
import types
from typing import Any

from torch import nn

from snn_rhythm.adapter import bare_class_of
from snn_rhythm.compiler.capture.refusal import users_line
from snn_rhythm.compiler.capture.watch import CALL_OF_A_MODULE, Watch
from snn_rhythm.compiler.ir.nodes import Place


class Places:
    """Looks at the stack of the recorded call, up to its `root`."""

    def __init__(self, watch: Watch) -> None:
        self.root: types.FrameType | None = None
        self.names: dict[int, str] = {}
        """The names of modules, by the id of their dicts, which a view of a module shares."""
        self._modules = watch.modules
        self._sites: dict[tuple[Any, ...], int] = {}
        self._places: dict[Any, Place] = {}

    def site(self) -> int:
        """Return a number for the chain of calls and modules that has led here, which is the same at every step."""
        frame: Any = sys._getframe(2)
        root, chain = self.root, list[Any]()
        while frame is not None and frame is not root:
            code = frame.f_code
            chain += self._modules.get(id(frame)) if code is CALL_OF_A_MODULE else id(code), frame.f_lasti
            frame = frame.f_back
        return self._sites.setdefault(tuple(chain), len(self._sites))

    def caller(self) -> types.FrameType | None:
        """Return the innermost frame that is being followed."""
        frame: types.FrameType | None = sys._getframe(1)
        while frame is not None and not hasattr(frame.f_trace, "watch"):
            frame = frame.f_back
        return frame

    def place(self, site: int, module: Any = None) -> Place:
        """Return the user's line and the innermost module, or else `module`, for the site at which the code is now."""
        if (site, module) not in self._places:
            frame: Any = sys._getframe(1)
            owner = module
            while frame is not None and frame is not self.root and not isinstance(owner, nn.Module):
                owner, frame = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None, frame.f_back
            is_found = isinstance(owner, nn.Module)
            name, kind = (self.names.get(id(vars(owner)), ""), bare_class_of(owner).__name__) if is_found else ("", "")
            self._places[site, module] = Place(name, kind, users_line())
        return self._places[site, module]
