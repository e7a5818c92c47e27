"""Nested tuples, lists and dicts. These stand in for PyTorch's own functions, which also know registered classes."""

from collections.abc import Callable
from typing import Any


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Returns `tree` with `function` applied to each leaf, and to the leaves at the same place in `others`."""
    if isinstance(tree, dict):
        return {key: tree_map(function, tree[key], *(other[key] for other in others)) for key in tree}
    if type(tree) in (tuple, list) or hasattr(tree, "_fields"):
        items = [tree_map(function, *each) for each in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree, *others)


def tree_map_only(kind: type, function: Callable[..., Any], tree: Any) -> Any:
    """Returns `tree` with `function` applied to the leaves of one class."""
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, tree)


def tree_leaves(tree: Any) -> list[Any]:
    """Returns the leaves in order."""
    leaves: list[Any] = []
    tree_map(leaves.append, tree)
    return leaves
