"""Which format is at a path or URL, and which parts it is kept in."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hpcdl.base.errors import InputError
from hpcdl.base.text import decoded, read_text
from hpcdl.config import urls
from hpcdl.config.labels import IMAGE_SUFFIXES

FileKind = Literal[
    "lmdb", "idx", "cifar", "image_folder", "image_list", "hdf5", "parquet", "vw", "text"
]

PARTS_FILE = "parts.json"
MAX_PARTS_FILE_BYTES = 16 << 20
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
HDF5_MAGIC = b"\x89HDF"

_IDX_IMAGES = re.compile(r"images([-.])idx3")
_KINDS_BY_SUFFIX: dict[tuple[str, ...], FileKind] = {
    (".mdb",): "lmdb",
    (".parquet",): "parquet",
    (".vw", ".vw.gz"): "vw",
    HDF5_SUFFIXES: "hdf5",
}
_KINDS_BY_MAGIC: dict[bytes, FileKind] = {b"PAR1": "parquet", HDF5_MAGIC: "hdf5"}


@dataclass(frozen=True)
class Layout:
    kind: FileKind
    parts: tuple[str, ...]
    counts: tuple[int, ...] = ()  # samples in each part, where a parts file gives them


def find_layout(location: str, kind: str = "auto", phase: str = "train") -> Layout:
    """`phase` chooses between the files of a folder that holds all of MNIST or CIFAR-10."""
    names = urls.names_in(location)
    if not names and location.startswith(
        ("http://", "https://")
    ):  # a web server need not list its folders
        names = [name for name in (PARTS_FILE, "data.mdb") if urls.exists(f"{location}/{name}")]
    if names:
        return _folder_layout(location, names, phase)
    if not urls.exists(location):
        raise InputError(
            f"the data {location} does not exist. Check the path; "
            "`hpcdl data pack` makes a database from images."
        )
    if kind == "image_list":
        return Layout("image_list", (location,))
    found = "hdf5" if kind == "hdf5" else _file_kind(location)
    return Layout(found, _hdf5_files(location) if found == "hdf5" else (location,))


def idx_labels_of(images: str) -> str:
    name = _IDX_IMAGES.sub(r"labels\1idx1", urls.name_of(images))
    return f"{urls.parent_of(images)}/{name}"


def _hdf5_files(location: str) -> tuple[str, ...]:
    """The file itself, or the files that it lists, as Caffe's HDF5Data layer has it."""
    if location.endswith(HDF5_SUFFIXES) or urls.read_start(location, 4) == HDF5_MAGIC:
        return (location,)
    if urls.is_url(location):
        names = decoded(urls.read_start(location, MAX_PARTS_FILE_BYTES))
    else:
        names = read_text(Path(location), "list of HDF5 files", max_bytes=MAX_PARTS_FILE_BYTES)
    files = []
    for number, line in enumerate(names.splitlines(), 1):
        if name := line.strip():
            tried = [urls.resolve(name), f"{urls.parent_of(location)}/{name}"]
            if not (file := next(filter(urls.exists, tried), None)):
                raise InputError(f"{location}:{number}: there is no file {name}. Check the path.")
            files.append(file)
    if not files:
        raise InputError(f"{location} is empty. List an HDF5 file on each line.")
    return tuple(files)


def _folder_layout(folder: str, names: list[str], phase: str) -> Layout:
    def inside(chosen: list[str]) -> tuple[str, ...]:
        return tuple(f"{folder}/{name}" for name in chosen)

    if PARTS_FILE in names:
        return _listed_parts(folder)
    if "data.mdb" in names:
        return Layout("lmdb", inside(["data.mdb"]))
    if "CURRENT" in names and any(name.startswith("MANIFEST-") for name in names):
        raise InputError(
            f"{folder} is a LevelDB database, and hpcdl reads LMDB. Make it again from the "
            "images with `hpcdl data pack` or Caffe's `convert_imageset -backend lmdb`, "
            "or copy its records as docs/data.md shows; then set backend: LMDB."
        )
    prefixes = ("train", "data_batch") if phase == "train" else ("t10k", "test")
    ours = [name for name in names if name.startswith(prefixes)]
    if images := [name for name in ours if _IDX_IMAGES.search(name)]:
        return Layout("idx", inside(images[:1]))
    if batches := [name for name in ours or names if re.search(r"_batch(_\d+)?\.bin$", name)]:
        return Layout("cifar", inside(batches))
    parts = [name for name in names if re.match(r"part-\d", name)] or [
        name for name in names if name.endswith((".parquet", ".vw", ".vw.gz", *HDF5_SUFFIXES))
    ]
    if parts:
        if "data.mdb" in urls.names_in(f"{folder}/{parts[0]}"):
            return Layout("lmdb", inside([f"{part}/data.mdb" for part in parts]))
        return Layout(_file_kind(f"{folder}/{parts[0]}"), inside(parts))
    for name in names:
        if name.lower().endswith(IMAGE_SUFFIXES):
            continue
        if urls.names_in(f"{folder}/{name}"):
            return Layout("image_folder", (folder,))
    raise InputError(
        f"{folder} holds no data that hpcdl knows: expected an LMDB, parts, or a folder of "
        "images for each class. For images in one folder, give a labels file instead."
    )


def _listed_parts(folder: str) -> Layout:
    location = f"{folder}/{PARTS_FILE}"
    try:
        record = json.loads(urls.read_start(location, MAX_PARTS_FILE_BYTES))
        parts = tuple(f"{folder}/{part['path']}" for part in record["parts"])
        counts = tuple(int(part["samples"]) for part in record["parts"])
        if record["kind"] not in ("lmdb", "vw", "text") or not parts:
            raise ValueError
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{location} is damaged. Run `hpcdl data split` again.") from None
    for part in parts:
        if not urls.exists(part):
            raise InputError(f"{part} is missing. Copy all of {folder}, or split the data again.")
    return Layout(record["kind"], parts, counts)


def _file_kind(location: str) -> FileKind:
    name = urls.name_of(location).lower()
    if _IDX_IMAGES.search(name):
        return "idx"
    if name.endswith(".bin"):
        return "cifar"
    for suffixes, kind in _KINDS_BY_SUFFIX.items():
        if name.endswith(suffixes):
            return kind
    try:
        start = urls.read_start(location, 1 << 16)
    except IsADirectoryError:
        raise InputError(f"the data folder {location} is empty. Check the path.") from None
    except OSError as error:
        raise InputError(f"cannot read {location}: {error.strerror}.") from None
    if start[:4] in _KINDS_BY_MAGIC:
        return _KINDS_BY_MAGIC[start[:4]]
    text = decoded(start).lower()
    lines = [line.strip() for line in text.splitlines() if line.strip()][:20]
    if lines and (kind_of_lines := _lines_kind(lines)):
        return kind_of_lines
    raise InputError(
        f"{location} is in no format that hpcdl knows. It reads LMDB, IDX, CIFAR-10, HDF5, "
        "Parquet, image folders and lists, Vowpal Wabbit text, and 'label<TAB>text' lines."
    )


def _lines_kind(lines: list[str]) -> FileKind | None:
    if any("\0" in line for line in lines):
        return None
    image = re.compile(rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\"?([\s,;]|$)")
    if all(line.endswith(HDF5_SUFFIXES) for line in lines):
        return "hdf5"
    named = [bool(image.search(line)) for line in lines]
    if 2 * sum(named) >= len(lines) or all(named[-2:]):  # a title may be longer than a short list
        return "image_list"
    if all("|" in line for line in lines):
        return "vw"
    tabbed = sum("\t" in line for line in lines)  # a title has none
    return "text" if "\t" in lines[0] or 2 * tabbed >= len(lines) else None
