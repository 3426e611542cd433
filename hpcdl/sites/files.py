"""Finding site profiles, and laying one over its scheduler's generic profile."""

import os
from pathlib import Path
from typing import Any

from hpcdl.base.bundled import bundled
from hpcdl.base.documents import Document, read_yaml
from hpcdl.base.errors import InputError, suggest
from hpcdl.base.paths import absolute
from hpcdl.sites.profile import Site

# Sections that are merged key by key; any other value replaces the one beneath it.
_SECTIONS = ("nodes", "gpus", "memory")


def user_config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "hpcdl"


def config_folders() -> list[Path]:
    """The project's, the user's, then the system's."""
    here = Path.cwd()
    # Another user's folder higher up, in /tmp say, must not put its set-up lines in our jobs.
    above = [path for path in here.parents if path.stat().st_uid in (0, os.getuid())]
    project = [path / ".hpcdl" for path in (here, *above) if not path.stat().st_mode & 0o1000]
    system = os.environ.get("XDG_CONFIG_DIRS", "").split(":")
    return [
        *(folder for folder in project if os.path.isdir(folder)),
        user_config_folder(),
        *(Path(folder) / "hpcdl" for folder in system if folder),
        Path("/etc/hpcdl"),
    ]


def named_sites() -> dict[str, Path]:
    folders = [*config_folders(), bundled("templates")]
    found = (path for folder in reversed(folders) for path in (folder / "sites").glob("*.yaml"))
    return {path.stem: path for path in sorted(found, key=lambda path: path.stem)}


def configured_site(flag: str | None = None) -> Path | None:
    """The profile that the flag, the environment or a config folder chooses, if any does."""
    if choice := flag or os.environ.get("HPCDL_SITE"):
        if Path(choice).expanduser().is_file():
            return absolute(Path(choice).expanduser())
        if choice in (sites := named_sites()):
            return sites[choice]
        raise InputError(
            f"{'--site' if flag else 'HPCDL_SITE'}: {choice!r} is neither a file nor a known site. "
            + suggest(choice, sites)
        )
    files = (folder / "site.yaml" for folder in config_folders())
    return next((path for path in files if path.is_file()), None)


def scheduler_names() -> list[str]:
    """Each scheduler has a template of its name."""
    return sorted(path.stem for path in bundled("templates").glob("*.j2") if "." not in path.stem)


def generic_site(scheduler: str) -> Path:
    return bundled("templates") / "sites" / f"{scheduler}.yaml"


def load_site(path: Path, discovered: dict[str, Any] | None = None) -> Site:
    """The generic profile, then what the live scheduler said, then the file's own keys."""
    own = read_yaml(path, "site profile")
    scheduler = own.to(Site).scheduler
    if scheduler not in (known := scheduler_names()):
        hint = suggest(scheduler, known)
        raise InputError(f"{own.place('scheduler')}: scheduler cannot be '{scheduler}'. {hint}")
    generic = generic_site(scheduler)
    layers = [own.values, discovered or {}]
    if path != generic:
        beneath = read_yaml(generic, "site profile").values
        layers = [beneath | {"description": "", "ask_scheduler": False}, *reversed(layers)]
    values: dict[str, Any] = {"name": path.stem}
    for layer in layers:
        for key, value in layer.items():
            values[key] = values.get(key, {}) | value if key in _SECTIONS else value
    site = Document(own.source, values, own.places).to(Site)
    if site.template:
        site.template = str(path.parent / Path(site.template).expanduser())
    return site
