"""Writing a site profile, and listing those that there are."""

from pathlib import Path
from typing import NamedTuple

import yaml

from hpcdl.base.errors import InputError
from hpcdl.base.files import write_text
from hpcdl.runs.catalog import safe_name
from hpcdl.schedulers.site_choice import discover_profile, site_file
from hpcdl.sites.files import load_site, named_sites, user_config_folder
from hpcdl.sites.profile import Site

_HEADER = "# Written by `hpcdl site init`. `hpcdl site show` lists every key that you can add.\n"


class ListedSite(NamedTuple):
    path: Path
    site: Site
    is_in_use: bool


def init_site(
    name: str | None = None,
    *,
    output: Path | None = None,
    scheduler: str | None = None,
    force: bool = False,
) -> Path:
    """Write what the live scheduler says: to `output`, under `name`, or as the default site."""
    path = output or user_config_folder() / (
        f"sites/{safe_name(name)}.yaml" if name else "site.yaml"
    )
    if path.exists() and not force:
        raise InputError(f"{path} exists. Pass --force to replace it, or choose another --output.")
    text = _HEADER + yaml.safe_dump(discover_profile(scheduler), sort_keys=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, text)
    return path


def list_sites() -> list[ListedSite]:
    """Those that --site can name, and the one in use."""
    in_use = site_file(None, None, quiet=True)
    paths = dict.fromkeys([*named_sites().values(), in_use])
    return [ListedSite(path, load_site(path), path == in_use) for path in paths]
