"""Labels files: an image's name and its class on each line, however the file was saved."""

import re
from collections.abc import Iterable, Iterator

from hpcdl.base.errors import InputError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".gif")
MAX_LINE_CHARACTERS = 8192
MAX_HEADER_LINES = 10

_SEPARATORS = ",;\t "
_NAME_END = re.compile(
    rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\"?(?=[{_SEPARATORS}])", re.IGNORECASE
)
_WHOLE_NUMBER = re.compile(r"\+?(-?\d+)(\.0*)?")


def labelled_images(lines: Iterable[tuple[int, str]], source: str) -> Iterator[tuple[str, str]]:
    """(name, class) for each numbered line, less comments and a header."""
    numbered: bool | None = None  # whether the labels are numbers, once there has been one
    for number, raw in lines:
        line = raw.replace("\xa0", " ").strip().rstrip(_SEPARATORS)
        if not line or line.startswith("sep=") or (line[0] == "#" and not _NAME_END.search(line)):
            continue
        name, label = _split(line[:MAX_LINE_CHARACTERS])
        whole = _WHOLE_NUMBER.fullmatch(label)
        if numbered is None and number <= MAX_HEADER_LINES and not whole and "." not in line[:-1]:
            continue
        if not name or not label or len(line) > MAX_LINE_CHARACTERS or _has_more_columns(label):
            raise InputError(
                f"{source}:{number}: expected an image's name and one label (a whole number or "
                "a class name), as in 'cats/1.jpg 0'."
            )
        if numbered not in (None, bool(whole)):
            raise InputError(
                f"{source}:{number}: the label is '{label[:40]}', but earlier ones are "
                f"{'whole numbers' if numbered else 'names'}. Use one kind throughout."
            )
        numbered = bool(whole)
        yield name, whole[1] if whole else label


def _split(line: str) -> tuple[str, str]:
    if ends := list(_NAME_END.finditer(line)):
        name, label = line[: ends[-1].end()], line[ends[-1].end() :]
    elif line.lower().rstrip('"').endswith(IMAGE_SUFFIXES):  # the label comes first, if at all
        label, name = [*re.split(r"[,;\t]", line, maxsplit=1), ""][:2]
    else:
        cut = max(map(line.rfind, _SEPARATORS))
        name, label = line[: max(cut, 0)], line[cut + 1 :]
    return _unquoted(name), _unquoted(label)


def _unquoted(cell: str) -> str:
    cell = cell.strip(_SEPARATORS)
    if len(cell) > 1 and cell[0] == cell[-1] == '"':
        return cell[1:-1].replace('""', '"').strip()
    return cell


def _has_more_columns(label: str) -> bool:
    return "\t" in label or bool(
        re.fullmatch(r"-?\d+([,;].*|[. ][-\d., ]*[1-9][-\d., ]*| 0.*)", label)
    )
