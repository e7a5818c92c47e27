"""Writes the manual's pages that list what the code has. Run it after changing a command or a fusable operation."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import typer

from snn_rhythm.compiler.ir.ops import names_of
from snn_rhythm.compiler.lowering.fragments import LOWERED_KINDS
from snn_rhythm.compiler.lowering.operations import ELEMENTWISE, FILLED_WITH
from snn_rhythm_recipes.commands.cli import app

_NOTICE = "<!-- Written by docs/generate.py. Do not edit. -->\n"

_COMMANDS = """# Commands

The `snn-rhythm` command comes with the `recipes` extra. `snn-rhythm COMMAND --help` prints the same as this page.
A `KEY=VALUE` word changes one of the [settings](training.md#settings).
"""

_OPERATIONS = """# Fusable operations

These are the PyTorch operations that `sr.compile` and `sr.Sequential` can put into a kernel. Any other operation still
works: PyTorch runs it between the kernels, and `net.explain(x)` names it.

## Elementwise arithmetic

A neuron's step may use these, and so may its surrogate gradient and any code between two layers. They are PyTorch's own
names, so `a + b` is `add` and `a > b` is `gt`. Their in-place forms work too.

{elementwise}

Constant tensors may come from {constants}.

## Layers and changes of shape

A module counts as the function that it calls, so `nn.Linear` is `linear`.

| A function that | Names |
| --- | --- |
{layers}

Weights must stay the same from step to step, and no operation may mix the samples of a batch. So `batch_norm` joins
a kernel only in evaluation mode. A product or a convolution that is quicker dense is left to PyTorch.
"""


def pages() -> dict[str, str]:
    """Each page's text, by its file name."""
    commands = typer.main.get_command(app).commands  # type: ignore[attr-defined]
    operations = _OPERATIONS.format(
        elementwise=_listed(ELEMENTWISE),
        constants=_listed(FILLED_WITH),
        layers="\n".join(f"| {kind.value} | {_listed(names_of(kind))} |" for kind in LOWERED_KINDS),
    )
    return {
        "commands.md": _NOTICE + _COMMANDS + "".join(_section(*each) for each in commands.items()),
        "operations.md": _NOTICE + operations,
    }


def _listed(names: Iterable[str]) -> str:
    shown = ("[...]" if name == "__getitem__" else name for name in names if not name.endswith("_backward"))
    return ", ".join(f"`{name}`" for name in sorted(shown) if not name.startswith("_"))


def _section(name: str, command: Any) -> str:
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    usage = " ".join(["snn-rhythm", name, *map(_word, arguments)])
    rows = "".join(f"| `{_word(each)}` | {_meaning(each)} |\n" for each in command.params if each.help)
    table = f"\n| | |\n| --- | --- |\n{rows}" * bool(rows)
    return f"\n## {name}\n\n`{usage}`\n\n{inspect.cleandoc(command.help)}\n{table}"


def _word(parameter: Any) -> str:
    is_option = parameter.param_type_name == "option"
    return ", ".join(parameter.opts) if is_option else parameter.metavar or parameter.name.upper()


def _meaning(parameter: Any) -> str:
    return parameter.help + (f" The default is `{parameter.default}`." if parameter.default else "")


if __name__ == "__main__":
    for file, text in pages().items():
        Path(__file__).with_name(file).write_text(text, encoding="utf-8")
