"""A run's snapshots: their names, checksums and pruning.

A snapshot is one safetensors file. Its header holds the iteration and a SHA-256 of the whole
file, taken with that field as zeros, so a copy is checked as well as the original.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from hpcdl.base.errors import HpcdlError
from hpcdl.base.files import replacing
from hpcdl.base.log import warn
from hpcdl.runs.directory import RunDir

FORMAT = 1

_NAME = re.compile(r"iter_(\d+)\.safetensors")
_FACTS_KEY = "hpcdl_snapshot"
_CHECKSUM = re.compile(rb'(?<="sha256":")[0-9a-f]{64}')
_UNSEALED = b"0" * 64
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_CHUNK_BYTES = 1 << 22


class DamagedSnapshotError(HpcdlError):
    pass


def path_of(run: RunDir, iteration: int) -> Path:
    return run.snapshots / f"iter_{iteration}.safetensors"


def listing(run: RunDir) -> dict[int, Path]:
    """The snapshots by iteration, oldest first. Their contents are not checked."""
    matches = ((_NAME.fullmatch(path.name), path) for path in run.snapshots.glob("iter_*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def newest_iteration(run: RunDir) -> int:
    """How far the run has saved, by the names alone; 0 if it has no snapshot."""
    return max(listing(run), default=0)


def metadata(facts: Mapping[str, Any]) -> dict[str, str]:
    """What to put in the header of the bytes that are given to `write`."""
    return {_FACTS_KEY: json.dumps({"format": FORMAT, **facts}), "sha256": _UNSEALED.decode()}


def write(run: RunDir, iteration: int, serialized: bytes) -> Path:
    header_end = 8 + int.from_bytes(serialized[:8], "little")
    checksum = hashlib.sha256(serialized).hexdigest().encode()
    path = path_of(run, iteration)
    with replacing(path) as aside:
        run.snapshots.mkdir(exist_ok=True)
        with aside.open("wb") as file:
            file.write(serialized[:8] + _CHECKSUM.sub(checksum, serialized[8:header_end]))
            file.write(memoryview(serialized)[header_end:])
    return path


def is_snapshot(path: Path) -> bool:
    """Whether the header says so: this tells a snapshot from a file of weights alone."""
    with suppress(OSError), path.open("rb") as file:
        return f'"{_FACTS_KEY}"'.encode() in _read_header(file)
    return False


def verified_facts(path: Path) -> dict[str, Any]:
    """What `metadata` was given, once the whole file has matched its checksum."""
    with path.open("rb") as file:
        header = _read_header(file)
        stored = _CHECKSUM.search(header)
        digest = hashlib.sha256(header[:8] + _CHECKSUM.sub(_UNSEALED, header[8:]))
        while stored and (chunk := file.read(_CHUNK_BYTES)):
            digest.update(chunk)
    if not stored or stored[0].decode() != digest.hexdigest():
        raise DamagedSnapshotError(f"snapshot {path} is damaged: it does not match its checksum.")
    facts: dict[str, Any] = json.loads(json.loads(header[8:])["__metadata__"][_FACTS_KEY])
    if facts["format"] > FORMAT:
        raise HpcdlError(f"{path} was written by a newer hpcdl. Upgrade to read it.")
    return facts


def newest_whole(run: RunDir) -> tuple[Path, dict[str, Any]] | None:
    """The snapshot to continue from, and its facts. Damaged newer ones are set aside."""
    damaged = []
    for path in reversed(listing(run).values()):
        try:
            facts = verified_facts(path)
        except DamagedSnapshotError:
            damaged.append(path)
            continue
        for newer in damaged:
            # Under its old name it would count as progress, and be kept in place of a good one.
            newer.replace(newer.with_suffix(".damaged"))
            warn(f"snapshot {newer} is damaged; falling back to {path.name}.")
        return path, facts
    if damaged:
        raise HpcdlError(
            f"every snapshot in {run.snapshots} is damaged. "
            "Restore one from a backup, or remove them to start again from iteration 0."
        )
    return None


def prune(run: RunDir, keep: int) -> None:
    """Remove all but the newest `keep`; 0 keeps them all."""
    for path in list(listing(run).values())[:-keep] if keep else []:
        path.unlink(missing_ok=True)


def remove_unfinished(run: RunDir) -> None:
    """Free the space that attempts killed while saving have left."""
    for path in run.snapshots.glob(".iter_*.part"):
        path.unlink(missing_ok=True)


def _read_header(file: BinaryIO) -> bytes:
    prefix = file.read(8)
    length = int.from_bytes(prefix, "little")
    return prefix + file.read(length) if length <= _MAX_HEADER_BYTES else b""
