import json
from pathlib import Path
from typing import Annotated

import typer

from hpcdl.base.errors import InputError
from hpcdl.cli import options as o

command = typer.Typer(
    no_args_is_help=True,
    help="Write and inspect site profiles.\n\n\b\nExample:\n  hpcdl site init",
)


@command.command()
def init(
    name: Annotated[str | None, typer.Argument(help="Default: your default site.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write it here.")] = None,
    scheduler: o.SchedulerName = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing file.")] = False,
) -> None:
    """Question the live scheduler and write a profile.

    \b
    Example:
      hpcdl site init
      hpcdl site init --output /etc/hpcdl/site.yaml
    """
    import yaml

    from hpcdl.base.files import write_text
    from hpcdl.runs.catalog import safe_name
    from hpcdl.schedulers.site_choice import discover_profile
    from hpcdl.sites.files import user_config_folder

    path = output or user_config_folder() / (
        f"sites/{safe_name(name)}.yaml" if name else "site.yaml"
    )
    if path.exists() and not force:
        raise InputError(f"{path} exists. Pass --force to replace it, or choose another --output.")
    header = "# Written by `hpcdl site init`. `hpcdl site show` lists every key that you can add.\n"
    text = header + yaml.safe_dump(discover_profile(scheduler), sort_keys=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, text)
    print(path)


@command.command("list")
def list_sites() -> None:
    """List the profiles that --site can name; * marks the one in use.

    \b
    Example:
      hpcdl site list
    """
    from hpcdl.cli.tables import print_columns
    from hpcdl.schedulers.site_choice import site_file
    from hpcdl.sites.files import load_site, named_sites

    in_use, rows = site_file(None, None, quiet=True), [("", "NAME", "SCHEDULER", "DESCRIPTION")]
    for path in dict.fromkeys([*named_sites().values(), in_use]):
        site = load_site(path)
        rows.append(
            ("*" * (path == in_use), path.stem, site.scheduler, site.description or str(path))
        )
    print_columns(rows)


@command.command()
def show(
    name: Annotated[str | None, typer.Argument(help="Default: the one in use.")] = None,
    site: o.SiteName = None,
    as_json: o.Json = False,
) -> None:
    """Print a profile with every key filled in.

    \b
    Example:
      hpcdl site show sharc
    """
    import msgspec
    import yaml

    from hpcdl.schedulers.site_choice import choose_site

    values = msgspec.to_builtins(choose_site(name or site, None, quiet=True))
    print(json.dumps(values) if as_json else yaml.safe_dump(values, sort_keys=False).rstrip())
