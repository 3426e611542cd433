"""Which images there are, and their labels: from a folder for each class, or a labels file."""

import os
from array import array
from collections.abc import Iterator, Sequence

from hpcdl.base.errors import InputError, suggest
from hpcdl.config import urls
from hpcdl.config.labels import IMAGE_SUFFIXES, labelled_images
from hpcdl.data.lines import stream_lines
from hpcdl.data.scratch import local_file
from hpcdl.rank.environment import heartbeat

MAX_FOLDER_DEPTH = 8
MAX_LABEL = 1 << 24  # the last whole number that float32 holds exactly


class ImageList:
    """The names are kept end to end, so that a million of them take some tens of megabytes."""

    def __init__(
        self, root: str, entries: Iterator[tuple[str, str]], classes: Sequence[str] = ()
    ) -> None:
        """`entries` are (name, class). Classes that are not numbers are numbered in sorted order,
        unless `classes` gives the order."""
        self.root = root
        self._names = bytearray()
        self._offsets = array("q", [0])
        first_seen: dict[str, int] = {}
        seen = array("i")
        for name, label in entries:
            self._names += os.fsencode(name)
            self._offsets.append(len(self._names))
            seen.append(first_seen.setdefault(label, len(first_seen)))
            heartbeat()
        numbered = not classes and all(map(_is_number, first_seen))
        self.classes = [] if numbered else list(classes or sorted(first_seen))
        numbers = {name: number for number, name in enumerate(self.classes)}
        if not numbered and (unknown := sorted(first_seen.keys() - numbers)):
            raise InputError(
                f"{root} has the class '{unknown[0]}', which the training data lacks. "
                + suggest(unknown[0], numbers)
            )
        renumbered = [int(label) if numbered else numbers[label] for label in first_seen]
        self.labels = array("i", (renumbered[label] for label in seen))

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        return os.fsdecode(bytes(self._names[self._offsets[index] : self._offsets[index + 1]]))

    def location(self, index: int) -> str:
        name = self.name(index)
        return name if name.startswith("/") or urls.is_url(name) else f"{self.root}/{name}"


def list_folder(folder: str, classes: Sequence[str] = ()) -> ImageList:
    entries = (
        (name, label)
        for label in urls.names_in(folder)
        if not label.lower().endswith(IMAGE_SUFFIXES)
        for name in _images_under(folder, label, MAX_FOLDER_DEPTH)
    )
    return ImageList(folder, entries, classes)


def list_labels_file(location: str, root: str = "", classes: Sequence[str] = ()) -> ImageList:
    """Without `root`, names start from the working directory or else from the file's folder."""
    path = local_file(location)

    def entries() -> Iterator[tuple[str, str]]:
        return labelled_images(stream_lines(path, "labels file"), location)

    if not root:
        first_name, _ = next(entries(), ("", ""))
        root = os.getcwd() if os.path.isfile(first_name) else urls.parent_of(location)
    return ImageList(root.rstrip("/"), entries(), classes)


def _images_under(root: str, folder: str, depth: int) -> Iterator[str]:
    for name in urls.names_in(f"{root}/{folder}", markers=True):
        if name.lower().endswith(IMAGE_SUFFIXES):
            yield f"{folder}/{name}"
        elif depth:
            yield from _images_under(root, f"{folder}/{name}", depth - 1)


def _is_number(label: str) -> bool:
    digits = label.removeprefix("-")
    return digits.isascii() and digits.isdigit() and len(digits) < 9 and int(digits) <= MAX_LABEL
