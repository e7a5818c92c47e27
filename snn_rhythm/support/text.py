"""Plain-text tables."""

from collections.abc import Iterable


def table(rows: Iterable[tuple[str, ...]]) -> str:
    """Rows of text as left-aligned columns."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
