"""Plain aligned columns, for commands that must start quickly and be easy to grep."""

from collections.abc import Sequence


def print_columns(rows: Sequence[Sequence[object]], *, right: int = 0) -> None:
    """The last `right` columns hold numbers, and are aligned to the right."""
    cells = [[_printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = "<" * (len(widths) - right) + ">" * right
    formats = [f"{side}{width}" for side, width in zip(sides, widths, strict=True)]
    for row in cells:
        print("  ".join(map(format, row, formats)).rstrip())


def _printable(text: str) -> str:
    """A name must not break the table, or send the terminal a command."""
    return text if text.isprintable() else repr(text)[1:-1]
