"""Plain aligned columns, for commands that must start quickly and be easy to grep."""

from collections.abc import Sequence


def print_columns(rows: Sequence[Sequence[object]]) -> None:
    cells = [[_printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _printable(text: str) -> str:
    """A name must not break the table, or send the terminal a command."""
    return text if text.isprintable() else repr(text)[1:-1]
