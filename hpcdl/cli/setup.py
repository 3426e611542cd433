"""`hpcdl setup`: build the optional parts that pip cannot install by itself."""

from pathlib import Path

import click

from hpcdl.cli import options


@click.group("setup")
def command() -> None:
    """Build optional parts, or install hpcdl on a cluster.

    \b
    Example:
      hpcdl setup horovod
    """


@command.command()
@click.option(
    "--wheel-dir",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where wheels are kept for reuse. Default: ~/.cache/hpcdl/wheels.",
)
@click.option("--quick", is_flag=True, help="Compile with -O1, for CI.")
@click.option("--rebuild", is_flag=True, help="Build even if Horovod works or a wheel is kept.")
def horovod(wheel_dir: Path | None, quick: bool, rebuild: bool) -> None:
    """Build Horovod against the installed torch and MPI.

    It uses NCCL where torch has CUDA and nvcc is in PATH, and checks the result on two ranks.
    Run it again after upgrading torch.

    \b
    Example:
      hpcdl setup horovod
    """
    from hpcdl.engines.horovod_build import default_wheel_dir, set_up
    from hpcdl.launch.horovod_trial import try_horovod

    print(set_up(wheel_dir or default_wheel_dir(), try_horovod, quick=quick, rebuild=rebuild))


@command.command()
@click.option("--python", metavar="PATH", help="The cluster's. Default: python3, if 3.10 or later.")
@click.option("--add", type=click.Choice(["dashboard", "all"]), help="Packages beyond the core.")
def core(python: str | None, add: str | None) -> None:
    """Install this hpcdl on a cluster, in a venv of its own.

    The cluster is that of `hpcdl --remote HOST`, $HPCDL_REMOTE or hpcdl.yaml.

    \b
    Example:
      hpcdl setup core --add dashboard
    """
    from hpcdl.remote.installing import install

    print(install(options.required_host("setup core"), python=python, add=add))
