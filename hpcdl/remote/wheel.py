"""This very hpcdl as a wheel of hpcdl-core. The laptop may have no clone and no build tools."""

import base64
import configparser
import csv
import hashlib
import io
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from hpcdl.base.bundled import bundled
from hpcdl.base.errors import HpcdlError
from hpcdl.base.install import BEYOND_CORE
from hpcdl.base.version import __version__

NAME = f"hpcdl_core-{__version__}-py3-none-any.whl"
_PLUGIN = "hydra_plugins/hpcdl_launcher"
_BUNDLED = ("templates", "models", "labs", "hostfiles", "docs")


def requirements() -> list[str]:
    beyond = {_project(line) for line in BEYOND_CORE.values()}
    listed = _distribution().requires or []
    return [line for line in listed if "extra ==" not in line and _project(line) not in beyond]


def build(folder: Path) -> Path:
    """The same files give the same bytes."""
    info = f"hpcdl_core-{__version__}.dist-info"
    needs = "".join(f"Requires-Dist: {line}\n" for line in requirements())
    files = {name: (path.read_bytes(), path.stat().st_mode) for name, path in sorted(_sources())}
    texts = {
        "METADATA": f"Metadata-Version: 2.1\nName: hpcdl-core\nVersion: {__version__}\n{needs}",
        "WHEEL": "Wheel-Version: 1.0\nGenerator: hpcdl\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": _entry_points(),
    }
    files |= {f"{info}/{name}": (text.encode(), 0) for name, text in texts.items()}
    rows = [(name, _hash(content), len(content)) for name, (content, _) in files.items()]
    csv.writer(record := io.StringIO()).writerows([*rows, (f"{info}/RECORD", "", "")])
    files[f"{info}/RECORD"] = (record.getvalue().encode(), 0)
    with zipfile.ZipFile(folder / NAME, "w") as wheel:
        for name, (content, mode) in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if mode & 0o100 else 0o100644) << 16
            wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return folder / NAME


def _sources() -> Iterator[tuple[str, Path]]:
    package = Path(__file__).parent.parent
    tops = {"hpcdl": package, _PLUGIN: package.parent / _PLUGIN}
    if not (package / "_bundled").is_dir():
        tops |= {f"hpcdl/_bundled/{name}": bundled(name) for name in _BUNDLED}
    for name, top in tops.items():
        for path in top.rglob("*"):
            if path.is_file() and path.parent.name != "__pycache__":
                yield f"{name}/{path.relative_to(top)}", path


def _entry_points() -> str:
    points = _distribution().entry_points
    groups = configparser.ConfigParser()
    for group in sorted(points.groups):
        groups[group] = {point.name: point.value for point in points.select(group=group)}
    groups.write(text := io.StringIO())
    return text.getvalue()


def _distribution() -> metadata.Distribution:
    for name in ("hpcdl-core", "hpcdl"):
        if found := next(iter(metadata.distributions(name=name)), None):
            return found
    raise HpcdlError("this hpcdl was not installed by pip. Run `pip install ./core` in its clone.")


def _project(requirement: str) -> str:
    return requirement.replace("<", ">").replace("=", ">").partition(">")[0].strip()


def _hash(content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest())
    return "sha256=" + digest.decode().rstrip("=")
