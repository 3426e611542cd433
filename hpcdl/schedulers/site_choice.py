"""Settling which site, and so which scheduler, a command works with."""

from pathlib import Path
from typing import Any

from hpcdl.base.errors import InputError
from hpcdl.base.log import note, warn
from hpcdl.schedulers.base import SchedulerError
from hpcdl.schedulers.registry import current_allocation, detect_scheduler, scheduler_named
from hpcdl.sites.files import configured_site, generic_site, load_site
from hpcdl.sites.profile import Site


def site_file(site: str | None, scheduler: str | None, *, quiet: bool = False) -> Path:
    path = configured_site(site)
    if scheduler:
        scheduler_named(scheduler)
        if path and (own := load_site(path).scheduler) != scheduler:
            if site:
                raise InputError(f"site {site} runs {own}, not {scheduler}. Drop one of the flags.")
            path = None
        return path or generic_site(scheduler)
    if path is None:
        detected = detect_scheduler()
        if not detected.has_queue and not quiet:
            note("There is no scheduler on this machine, so the job runs here.")
        path = generic_site(detected.name)
    return path


def choose_site(site: str | None, scheduler: str | None, *, quiet: bool = False) -> Site:
    """The profile, completed by the live scheduler if it asks for that and one is there."""
    path = site_file(site, scheduler, quiet=quiet)
    profile = load_site(path)
    live = scheduler_named(profile.scheduler)
    if profile.ask_scheduler and live.location():
        try:
            return load_site(path, live.discover())
        except SchedulerError as error:
            warn(f"cannot ask {live.name} about its nodes, so the profile stands alone: {error}")
    return profile


def require_scheduler(site: Site) -> None:
    scheduler = scheduler_named(site.scheduler)
    if scheduler.location() is None:
        raise InputError(
            f"site {site.name} runs {scheduler.name}, whose {scheduler.submit_program} is not on "
            "PATH. Submit from a login node, or pass --scheduler local to run on this machine."
        )


def discover_profile(scheduler_name: str | None) -> dict[str, Any]:
    """A profile's keys, for `site init`."""
    scheduler = scheduler_named(scheduler_name) if scheduler_name else detect_scheduler()
    require_scheduler(load_site(generic_site(scheduler.name)))
    return _without_unknowns({"scheduler": scheduler.name, **scheduler.discover()})


def _without_unknowns(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_unknowns(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if value is not None
    }


def site_here(site: str | None, scheduler: str | None) -> Site:
    """The configured site if we are inside one of its jobs, else the scheduler's generic one."""
    ours, _ = current_allocation(scheduler)
    return load_site(site_file(site, None if site else ours.name))
