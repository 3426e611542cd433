"""`hpcdl report`"""

from pathlib import Path

import click

from hpcdl.cli import options


@click.command("report")
@options.runs
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A .html or .csv. Default: report.html.",
)
@click.option(
    "--tensorboard",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Write TensorBoard event files there.",
)
def command(runs: tuple[str, ...], output: Path | None, tensorboard: Path | None) -> None:
    """Write runs as one offline page, or their metrics as CSV.

    The page has the dashboard's views.

    \b
    Example:
      hpcdl report lenet-sync lenet-async --output report.html
      hpcdl report lenet --output metrics.csv
      hpcdl report lenet --tensorboard events
    """
    from hpcdl.api.reports import write_report

    print(*write_report(runs, output, tensorboard=tensorboard), sep="\n")
