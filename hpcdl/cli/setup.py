"""`hpcdl setup`: build the optional parts that pip cannot install by itself."""

from pathlib import Path
from typing import Annotated

import typer

command = typer.Typer(
    no_args_is_help=True,
    help="Build optional parts for this environment.\n\n\b\nExample:\n  hpcdl setup horovod",
)


@command.command()
def horovod(
    wheel_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            file_okay=False,
            help="Where wheels are kept for reuse. [default: ~/.cache/hpcdl/wheels]",
        ),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Compile with -O1, for CI.")] = False,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Build even if Horovod works or a wheel is kept.")
    ] = False,
) -> None:
    """Build Horovod against the installed torch and MPI, and check it on two ranks.

    It uses NCCL where torch has CUDA and nvcc is in PATH. Run it again after upgrading torch.

    \b
    Example:
      hpcdl setup horovod
    """
    from hpcdl.engines.horovod_build import default_wheel_dir, set_up

    print(set_up(wheel_dir or default_wheel_dir(), quick=quick, rebuild=rebuild))
