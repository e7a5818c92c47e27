"""Lists the names that each line of a function reads and writes. An instruction that is not known is reported."""

import dis
import enum
import functools
import re
import types
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

REFLECTION = frozenset(["getattr", "hasattr", "setattr", "delattr", "vars", "dir", "attrgetter", "methodcaller"])
"""These functions reach attributes that no instruction names."""
_REFLECTIVE_ATTRIBUTES = frozenset(
    f"__{name}__" for name in ("dict", "getattr", "getattribute", "setattr", "delattr", "reduce_ex", "getstate")
)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_BRANCH = re.compile(r"COMPARE_OP|CONTAINS_OP|UNARY_NOT|.*JUMP.*IF_(TRUE|FALSE).*")
_ROUNDING = frozenset(["min", "max", "abs", "int", "round", "bool", "divmod", "pow", "math", "np", "numpy", "get"])
_CUTTING = ("zip", "islice", "deque", "map")
_DOTTED_FIELD = re.compile(r"\{\w*\.[A-Za-z_]")
"""With such a string, `format` reads an attribute."""
_FILLERS = ("EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL", "PRECALL")


class Use(enum.IntEnum):
    """How an attribute is read. Only the last lets its value affect anything else."""

    COUNT = 0
    """As in `self.calls += 1`."""
    APPEND = 1
    """As in `self.history.append(x)`."""
    READ = 2


@dataclass
class Line:
    """What one line of source can touch, other than the function's own variables."""

    loads: list[tuple[str, Use]] = field(default_factory=list)
    """The names of attributes, and of variables of enclosing functions."""
    stores: set[str] = field(default_factory=set)
    assignments: set[str] = field(default_factory=set)
    """Those of the stores that do more than add to what was there."""
    globals: list[list[str]] = field(default_factory=list)
    """Each global that it reads, followed by the attributes that it takes from that in turn."""
    stored_globals: set[str] = field(default_factory=set)
    imports: list[tuple[str, int]] = field(default_factory=list)
    """Each module's name, and its number of leading dots."""
    reflected: set[str | None] = field(default_factory=set)
    """The variables of which it may touch any attribute. None stands for an object that is not known."""
    has_jumps: bool = False
    decides: bool = False
    """Whether it branches, compares, slices, or does more with numbers than add, multiply or divide."""
    looked_into: set[str | None] = field(default_factory=set)
    """The variables that it indexes, which is a decision unless they are tensors. None stands for any other object."""
    measures: bool = False
    """Whether the lengths of its tensors may matter to it without its asking them."""
    has_slices: bool = False
    variables: list[str] = field(default_factory=list)
    sinks: dict[Any, tuple[Use | None, str]] = field(default_factory=dict)
    """By their places in the source, the calls whose result goes straight into a counter, a history or (with no use)
    an attribute, and nowhere else; and that attribute's name."""
    unknown: str = ""
    """An instruction that uses a name in a way that is not known here."""


@functools.lru_cache(maxsize=4096)
def lines_of(code: types.CodeType, first_line: int) -> dict[int | None, Line]:
    """Return the lines by their numbers. `first_line` tells apart equal functions that stand in different places."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _FILLERS]
    lines: dict[int | None, Line] = defaultdict(Line)
    assigned: dict[int | None, set[str]] = defaultdict(set)
    chained: set[int] = set()
    for at, step in enumerate(steps):
        number = step.positions and step.positions.lineno
        line, name = lines[number], step.argval
        line.has_jumps |= step.opcode in dis.hasjrel
        _note_decision(steps, at, line)
        if step.opname == "CALL" and (sink := _sink(steps, at)):
            line.sinks[tuple(step.positions or ())] = sink
        if "STORE_FAST" in step.opname or step.opname == "STORE_DEREF":
            assigned[number].update(name if isinstance(name, tuple) else [name])
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            if not (name in REFLECTION and _note_reflection(steps, at, line)):
                end = at + 1
                while steps[end].opname in _ATTRIBUTE_LOADS and steps[end].argval not in _REFLECTIVE_ATTRIBUTES:
                    end += 1
                line.globals.append([each.argval for each in steps[at:end]])
                chained.update(range(at + 1, end))
        elif step.opname in (*_ATTRIBUTE_LOADS, "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            if name in _REFLECTIVE_ATTRIBUTES:
                is_on_base = any(chain[0] in ("super", "object") for chain in line.globals) and code.co_argcount
                subject = None if step.is_jump_target else _variable(steps[at - 1], last=True)
                line.reflected.add(code.co_varnames[0] if is_on_base else subject)
            line.loads += [] if at in chained else [(name, _use(steps, at))]
        elif step.opname in ("STORE_ATTR", "DELETE_ATTR", "STORE_DEREF", "DELETE_DEREF"):
            line.stores.add(name)
            line.assignments.update([name] * (steps[at - 2].argrepr not in ("+=", "-=")))
        elif step.opname == "LOAD_CONST" and isinstance(name, str) and _DOTTED_FIELD.search(name):
            line.reflected.add(None)
        elif step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            line.stored_globals.add(name)
        elif step.opname == "IMPORT_NAME":
            line.imports.append((name, steps[at - 2].argval))
        elif step.opname == "MATCH_CLASS":
            line.reflected.add(None)
        elif step.opcode in dis.hasfree or step.opname.endswith("DEREF"):
            line.loads += [(name, Use.READ)] * (step.opname != "MAKE_CELL")
        elif step.opcode in dis.hasname and step.opname not in ("STORE_NAME", "DELETE_NAME"):
            line.unknown = step.opname
    for number, line in lines.items():  # A variable is looked up when its line begins.
        line.reflected = {None if name in assigned[number] else name for name in line.reflected}
    return dict(lines)


def _use(steps: list[dis.Instruction], at: int) -> Use:
    load, following = steps[at], steps[at + 1]
    if following.opname in _ATTRIBUTE_LOADS and following.argval == "append":
        return Use.APPEND
    # An augmented assignment loads and stores its target at one place in the source.
    store = "STORE_ATTR", load.argval, load.positions
    end = next((end for end, step in enumerate(steps) if (step.opname, step.argval, step.positions) == store), 0)
    is_augmented = end > at and steps[at - 1].opname == "COPY" and steps[end - 2].argrepr in ("+=", "-=")
    return Use.COUNT if is_augmented else Use.READ


def _note_decision(steps: list[dis.Instruction], at: int, line: Line) -> None:
    step = steps[at]
    if "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF":
        line.variables += step.argval if isinstance(step.argval, tuple) else [step.argval]
    name = step.argval if step.opcode in dis.hasname else None
    has_bounds = "SLICE" in step.opname and [each.argrepr for each in steps[at - 2 : at]] != ["None", "None"]
    is_cut = has_bounds or name in _CUTTING or (isinstance(step.argval, slice) and step.argval != slice(None))
    # A difference may be negative, and then gives an empty range or list, as a late start does.
    is_linear = step.opname != "BINARY_OP" or step.argrepr.rstrip("=") in ("+", "*", "/", "@", "[]")
    if (step.opname == "BINARY_SUBSCR" or step.argrepr == "[]") and not _is_constant(steps[at - 1]):
        subject = [each for each in steps[:at] if _span(each)[0] == _span(step)[0]]
        line.looked_into.add(_variable(subject[0]) if len(subject) == 1 else None)
    starts_late = name == "range" and _starts_late(steps[at:])
    is_branch = name in _ROUNDING or bool(_BRANCH.fullmatch(step.opname))
    line.decides |= is_cut or not is_linear or starts_late or is_branch
    line.measures |= name in (*_CUTTING, "len")
    line.has_slices |= is_cut


def _is_constant(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_CONST", "LOAD_SMALL_INT")


def _starts_late(steps: list[dis.Instruction]) -> bool:
    """Return whether the call of `range` that begins here may start after 1, or has a stride."""
    call = next((step for step in steps if step.opname == "CALL" and _span(step)[0] == _span(steps[0])[0]), None)
    starts_early = _is_constant(steps[1]) and steps[1].argval in (0, 1)
    return call is None or not (call.arg == 1 or (call.arg == 2 and starts_early))


def _sink(steps: list[dis.Instruction], at: int) -> tuple[Use | None, str] | None:
    following = steps[at + 1]
    if following.opname == "CALL" and following.arg == 1:
        start = _span(following)[0]
        names = [step for step in steps[:at] if step.opname in _ATTRIBUTE_LOADS and _span(step)[0] == start]
        return (Use.APPEND, names[-2].argval) if len(names) > 1 and names[-1].argval == "append" else None
    kinds = [step.opname for step in steps[at + 1 : at + 4]]
    if following.argrepr == "+=" and kinds[1:] == ["SWAP", "STORE_ATTR"]:
        return Use.COUNT, steps[at + 3].argval
    is_stored = _variable(following) is not None and kinds[1:2] == ["STORE_ATTR"]
    return (None, steps[at + 2].argval) if is_stored else None


def _variable(step: dis.Instruction, last: bool = False) -> str | None:
    """Return the variable that an instruction loads. Some load two."""
    if not step.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")):
        return None
    return step.argval[-last] if isinstance(step.argval, tuple) else step.argval


def _note_reflection(steps: list[dis.Instruction], at: int, line: Line) -> bool:
    """Note a call such as `getattr(x, "name")` or `vars(self)`. Return false if it has neither of those forms."""
    spans = [_span(step) for step in steps[at:]]
    calls = (end for end, step in enumerate(steps[at:]) if step.opname == "CALL" and spans[end][0] == spans[0][0])
    end = next(calls, 0)
    if steps[at].argval in ("attrgetter", "methodcaller") or end < 2 or any(None in span[0] for span in spans[:end]):
        return False
    inner = range(1, end)
    if any(steps[at + each].opcode in dis.hasjrel for each in inner):
        return False
    # Each argument ends with an instruction whose source is part of no later one's.
    ends = [a for a in inner if not any(spans[b][0] <= spans[a][0] and spans[a][1] <= spans[b][1] for b in inner[a:])]
    subject, *others = (steps[at + each] for each in ends)
    if others and others[0].opname == "LOAD_CONST" and not isinstance(subject.argval, tuple):
        line.loads.append((others[0].argval, Use.READ))
        for names in (line.stores, line.assignments) * (steps[at].argval in ("setattr", "delattr")):
            names.add(others[0].argval)
        return True
    line.reflected.add(_variable(subject))
    return True


def _span(step: dis.Instruction) -> tuple[tuple[int | None, ...], tuple[int | None, ...]]:
    first, last, start, end = step.positions or dis.Positions()
    return (first, start), (last, end)
