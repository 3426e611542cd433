"""`--points FILE`: a sweep's values from CSV or JSON Lines, a run for each row."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from hpcdl.base.errors import InputError
from hpcdl.base.text import read_text

MAX_POINTS_BYTES = 16 << 20
KEY = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)

Point = dict[str, str]


def read_points(path: Path) -> list[Point]:
    text = read_text(path, "--points file", max_bytes=MAX_POINTS_BYTES)
    is_json = text.lstrip().startswith(("{", "["))
    points: list[Point] = []
    for line, point in _json_rows(path, text) if is_json else _csv_rows(path, text):
        if points and point.keys() != points[0].keys():
            raise InputError(
                f"{path}:{line}: the keys are {', '.join(point)}, but the first point's are "
                f"{', '.join(points[0])}. Give every point the same keys."
            )
        points.append({key: point[key] for key in (points[0] if points else point)})
    if not points:
        raise InputError(f"{path} has no points. Write a header, then a row for each run.")
    return points


def _csv_rows(path: Path, text: str) -> Iterator[tuple[int, Point]]:
    header = text.lstrip().partition("\n")[0]  # no key holds any of the three
    delimiter = max(",;\t", key=header.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    keys: list[str] = []
    try:
        for cells in ([cell.strip() for cell in row] for row in reader):
            if not any(cells):
                continue
            if not keys:
                keys = _checked_keys(cells, f"{path}:{reader.line_num}")
            elif len(cells) != len(keys):
                raise InputError(
                    f"{path}:{reader.line_num}: this row has {len(cells)} values, and the header "
                    f"{len(keys)}. Give one for each key, in quotes if it holds {delimiter!r}."
                )
            else:
                yield reader.line_num, dict(zip(keys, cells, strict=True))
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: {error}. Check its quotes.") from None


def _json_rows(path: Path, text: str) -> Iterator[tuple[int, Point]]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not (row and isinstance(row, dict)):
            raise InputError(
                f'{path}:{number}: this is no JSON object. Write one a line, as in {{"lr": 0.1}}.'
            )
        _checked_keys(list(row), f"{path}:{number}")
        yield number, {key: _as_text(value) for key, value in row.items()}


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _checked_keys(keys: list[str], place: str) -> list[str]:
    for key in keys:
        if not KEY.fullmatch(key):
            raise InputError(
                f"{place}: {key[:40]!r} is not a key. Name each value with letters, digits and "
                "_.- only, as in lr. A CSV file's first row is those names."
            )
    if len(set(keys)) < len(keys):
        raise InputError(f"{place}: a key is given twice. Keep one.")
    return keys
