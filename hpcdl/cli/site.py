"""`hpcdl site`"""

import json
from pathlib import Path

import click

from hpcdl.cli import options
from hpcdl.cli.tables import print_columns


@click.group("site")
def command() -> None:
    """Write and inspect site profiles.

    \b
    Example:
      hpcdl site init
    """


@command.command()
@click.argument("name", required=False, help="Default: your default site.")
@click.option(
    "--output", "-o", type=click.Path(path_type=Path), metavar="FILE", help="Write it here."
)
@options.scheduler
@click.option("--force", is_flag=True, help="Replace an existing file.")
def init(name: str | None, output: Path | None, scheduler: str | None, force: bool) -> None:
    """Question the live scheduler and write a profile.

    \b
    Example:
      hpcdl site init
      hpcdl site init --output /etc/hpcdl/site.yaml
    """
    from hpcdl.api.sites import init_site

    print(init_site(name, output=output, scheduler=scheduler, force=force))


@command.command("list")
def list_command() -> None:
    """List the profiles that --site can name; * marks the one in use.

    \b
    Example:
      hpcdl site list
    """
    from hpcdl.api.sites import list_sites

    rows = [
        ("*" * is_in_use, path.stem, site.scheduler, site.description or str(path))
        for path, site, is_in_use in list_sites()
    ]
    print_columns([("", "NAME", "SCHEDULER", "DESCRIPTION"), *rows])


@command.command()
@click.argument("name", required=False, help="Default: the one in use.")
@options.site
@options.as_json
def show(name: str | None, site: str | None, as_json: bool) -> None:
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
