"""`hpcdl setup`: build the optional parts that pip cannot install by itself."""

from pathlib import Path

import click


@click.group("setup")
def command() -> None:
    """Build optional parts for this environment.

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

    print(set_up(wheel_dir or default_wheel_dir(), quick=quick, rebuild=rebuild))
