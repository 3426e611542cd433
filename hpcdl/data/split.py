"""One database or text file -> a folder of parts, which nodes can stage or fetch separately."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from hpcdl.base.errors import InputError
from hpcdl.config.layouts import PARTS_FILE, Layout, find_layout
from hpcdl.data.databases import open_database, write_database
from hpcdl.data.lines import LineFile
from hpcdl.data.order import rank_slice
from hpcdl.data.progress import progress
from hpcdl.data.scratch import local_file, writing_folder
from hpcdl.data.text import is_header
from hpcdl.runs.files import write_json

Item = TypeVar("Item")


def split(location: str, output: str, parts: int) -> list[int]:
    """Cut the data into consecutive parts of nearly one size, and give their sizes."""
    layout = find_layout(location)
    total, samples = _samples(layout, location)
    if total < parts:
        raise InputError(f"{location} has only {total} samples. Lower --parts.")
    counts = [len(rank_slice(total, part, parts)) for part in range(parts)]
    with (
        writing_folder(output, last=PARTS_FILE) as folder,
        progress(f"splitting {total:,} samples", total) as advance,
    ):
        listed = []
        for number, count in enumerate(counts):
            share = _counted(itertools.islice(samples, count), advance)
            file = _write_part(folder / f"part-{number:05d}", layout.kind, share)
            listed.append({"path": str(file.relative_to(folder)), "samples": count})
        write_json(folder / PARTS_FILE, {"kind": layout.kind, "parts": listed})
    return counts


def _samples(layout: Layout, location: str) -> tuple[int, Iterator[Any]]:
    if layout.kind == "lmdb":
        databases = [open_database(local_file(part)) for part in layout.parts]
        records = (record for part in databases for record in part.records(range(len(part))))
        return sum(map(len, databases)), records
    if layout.kind not in ("vw", "text"):
        raise InputError(
            f"{location} is {layout.kind} data, and only LMDB and text can be split. "
            "`hpcdl data pack` makes an LMDB from images."
        )
    files = [LineFile(local_file(part), part) for part in layout.parts]
    spans = [range(len(file) > 0 and is_header(file[0]), len(file)) for file in files]
    lines = (file[index] for file, span in zip(files, spans, strict=True) for index in span)
    return sum(map(len, spans)), lines


def _write_part(stem: Path, kind: str, samples: Iterable[Any]) -> Path:
    if kind == "lmdb":
        write_database(stem, samples)
        return stem / "data.mdb"
    path = stem.with_suffix(".vw" if kind == "vw" else ".tsv")
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in samples)
    return path


def _counted(items: Iterable[Item], advance: Callable[[int], None]) -> Iterator[Item]:
    for item in items:
        yield item
        advance(1)
