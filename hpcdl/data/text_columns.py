"""Where a tab-separated table keeps its labels and its texts, judged from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean

from hpcdl.base.errors import InputError
from hpcdl.config.cells import (
    LABEL_HEADINGS,
    cell_at,
    cells_of,
    columns_headed,
    filled_columns,
    listed,
    trimmed,
    warn_once,
)
from hpcdl.config.labels import MAX_HEADER_LINES

SURVEYED_LINES = 1000

_TEXT_HEADINGS = ("text", "sentence", "review", "comment", "content", "body", "message", "tweet")
_HEADING = re.compile(r"[\w#-]*( [\w-]+)?")
_NUMBER = re.compile(r"[-+]?[\d.]+")

Row = list[str]


@dataclass(frozen=True, kw_only=True)
class TextColumns:
    skipped: int = 0  # lines of title and header
    label: int = 0
    text: int = 1
    is_last: bool = True  # no column follows the text, so it may hold tabs

    def entry(self, line: str) -> tuple[str, str]:
        """The label and the text. Either is empty if the line lacks it."""
        cells = _cells(line)
        text = " ".join(cells[self.text :]) if self.is_last else cell_at(cells, self.text)
        return cell_at(cells, self.label), text


def _cells(line: str) -> Row:
    if '"' in line:
        try:
            return cells_of([line], "\t", strict=True)
        except csv.Error:  # the quotes are the text's own, as in `"Great" film`
            pass
    return trimmed(line.split("\t"))


def find_columns(lines: Sequence[str], source: str, classes: Collection[str] = ()) -> TextColumns:
    """`lines` are the first that are not blank. A line with one of `classes` is surely data."""
    rows = [_cells(line) for line in lines]
    skipped, header = _header(rows, source, classes)
    if not (data := [row for row in rows[skipped:] if row]):
        return TextColumns(skipped=skipped)
    labels, texts = columns_headed(header, LABEL_HEADINGS), columns_headed(header, _TEXT_HEADINGS)
    others = [column for column in filled_columns(header, data) if column not in labels + texts]
    if not labels and not texts:
        labels, texts = _by_contents(others, data, has_header=bool(header))
    labels, texts = labels or others, texts or others
    for heading, found in (("label", labels), ("text", texts)):
        if len(found) != 1:
            fix = "Call its column" if header else "Add a header that calls its column"
            problem = f"the {heading} could be {listed(header, found)}" if found else ""
            raise InputError(
                f"{source}: {problem or f'no column holds a {heading}'}. {fix} '{heading}'."
            )
    is_last = texts[0] > labels[0] and texts[0] >= len(header) - 1
    return TextColumns(skipped=skipped, label=labels[0], text=texts[0], is_last=is_last)


def _header(rows: list[Row], source: str, classes: Collection[str]) -> tuple[int, Row]:
    """How many rows come before the data, and the header among them, if there is one."""
    counts = Counter(cell for row in rows for cell in set(row) if cell)
    for place, row in enumerate(rows[:MAX_HEADER_LINES]):
        named = [columns_headed(row, headings) for headings in (LABEL_HEADINGS, _TEXT_HEADINGS)]
        is_new = all(counts[cell] <= 1 and cell not in classes for cell in row)
        if all(named) or (any(named) and is_new and len(row) > 1):
            return place + 1, row
        if not is_new:
            break
    titles = 0
    while titles < min(len(rows) - 1, MAX_HEADER_LINES) and sum(map(bool, rows[titles])) < 2:
        if any(counts[cell] > 1 or cell in classes for cell in rows[titles]):
            break
        titles += 1
    first, rest = (rows[titles], rows[titles + 1 :]) if rows else ([], [])
    is_header = _stands_apart(first, rest) and not any(cell in classes for cell in first)
    if skipped := titles + is_header:
        shown = " ".join(rows[skipped - 1])[:60]
        warn_once(
            f"{source}: '{shown}' is taken for a {'header' if is_header else 'title'}. If it is "
            "a sample, put a header that says 'label' and 'text' above it."
        )
    return skipped, first if is_header else []


def _stands_apart(first: Row, rest: list[Row]) -> bool:
    """Whether it reads like headings, above a column of classes that it is not one of."""
    if not rest or not all(map(_HEADING.fullmatch, first)):
        return False
    if any(cell and cell == cell_at(row, c) for row in rest for c, cell in enumerate(first)):
        return False
    for column, cell in enumerate(first):
        values = Counter(cell_at(row, column) for row in rest)
        if all(map(_NUMBER.fullmatch, values)) and not _NUMBER.fullmatch(cell):
            return True
        rare = sum(count == 1 for count in values.values())
        if len(values) < len(rest) and rare <= max(1, len(values) // 10) and any(values):
            return True
    return False


def _by_contents(
    columns: list[int], rows: list[Row], *, has_header: bool
) -> tuple[list[int], list[int]]:
    """The columns that could be the label, and the text. Labels are short, and repeat."""
    if not has_header:  # a stray tab in a few texts makes no column
        filled = [c for c in columns if 2 * sum(bool(cell_at(r, c)) for r in rows) > len(rows)]
        columns = sorted({*columns[:2], *filled})
    if len(columns) < 2:
        return [0], [1]
    values = {column: [cell_at(row, column) for row in rows] for column in columns}
    kinds = {column: len(set(cells)) for column, cells in values.items()}
    words = {c: fmean(len(cell.split()) for cell in cells) for c, cells in values.items()}
    first, second, *more = columns
    if not more:
        is_shorter = words[second] < words[first] and kinds[second] < kinds[first]
        is_word = words[second] <= 1 and words[first] >= 2 and kinds[second] <= kinds[first]
        repeats = kinds[first] == len(rows) >= 4 * kinds[second] and words[second] <= words[first]
        return ([second], [first]) if is_shorter or is_word or repeats else ([first], [second])
    # A label, then a title and a body, are a label and one text.
    are_prose = all(words[c] >= 2 and kinds[c] > kinds[first] for c in columns[1:])
    if are_prose and not has_header:
        return [first], [second]
    return columns, columns
