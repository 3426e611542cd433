"""What tables of labels share: cells as a CSV reader sees them, and the names of columns."""

import csv
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from hpcdl.base.log import warn

LABEL_HEADINGS = ("label", "class", "category", "target", "sentiment", "polarity")

_INDEX_HEADINGS = ("", "id", "index", "idx", "no", "nr", "row", "unnamed")
_QUALIFIERS = {"id", "name", "index", "idx", "no", "number", "true"}
_MAX_CELL_CHARACTERS = 16 << 20


def cells_of(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> list[str]:
    """The first record, less the empty cells at its end. It may raise csv.Error."""
    if csv.field_size_limit() < _MAX_CELL_CHARACTERS:
        csv.field_size_limit(_MAX_CELL_CHARACTERS)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    return trimmed(next(reader, []))


def trimmed(cells: Iterable[str]) -> list[str]:
    kept = [cell.strip() for cell in cells]
    while kept and not kept[-1]:
        kept.pop()
    return kept


def columns_headed(header: Sequence[str], headings: Sequence[str]) -> list[int]:
    """The columns called `headings[0]` or, failing that, any of them: `Class ID`, `labels`."""
    names = [_words(cell) for cell in header]
    known = {*headings, *(f"{word}{ending}" for word in headings for ending in ("s", "es"))}
    return [column for column, words in enumerate(names) if words == [headings[0]]] or [
        column
        for column, words in enumerate(names)
        if known.intersection(words) and set(words) <= known | _QUALIFIERS
    ]


def filled_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[int]:
    """Those that hold something, other than the row numbers that pandas or a database adds."""
    found = []
    for column in range(max(map(len, rows), default=0)):
        values = [cell_at(row, column) for row in rows]
        is_index = bool(header) and "".join(_words(cell_at(header, column))) in _INDEX_HEADINGS
        if any(values) and not (is_index and len(set(values)) == len(values)):
            found.append(column)
    return found


def cell_at(row: Sequence[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def listed(header: Sequence[str], columns: Sequence[int]) -> str:
    """The columns, for a message."""
    names = (cell_at(header, column)[:40] for column in columns)
    pairs = zip(columns, names, strict=True)
    return " or ".join(f"'{name}'" if name else f"column {column + 1}" for column, name in pairs)


def warn_once(message: str) -> None:
    """Every rank reads the same file."""
    if os.environ.get("RANK", "0") == "0":
        warn(message)


def warn_of_case(classes: Collection[str], source: str) -> None:
    spellings = defaultdict(list)
    for name in sorted(classes):
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        spellings[plain].append(f"'{name}'")
    if twins := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        more = f", and so do {len(twins) - 1} more" if twins[1:] else ""
        warn_once(
            f"{source}: the classes {twins[0]} differ only in case or form{more}. They count as "
            "different classes. If they are one, spell them alike."
        )


def _words(heading: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower())
