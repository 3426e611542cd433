from pathlib import Path
from typing import Annotated

from typer import Option

from hpcdl.base.errors import InputError
from hpcdl.base.log import warn
from hpcdl.cli import options as o


def command(
    runs: o.Runs,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="A .html or .csv. Default: report.html."),
    ] = None,
    tensorboard: Annotated[
        Path | None, Option(metavar="DIR", help="Write TensorBoard event files there.")
    ] = None,
) -> None:
    """Write the dashboard's views of runs as one offline page, or their metrics as CSV.

    \b
    Example:
      hpcdl report lenet-sync lenet-async --output report.html
      hpcdl report lenet --output metrics.csv
      hpcdl report lenet --tensorboard events
    """
    if output is None and tensorboard is None:
        output = Path("report.html")
    if output and output.suffix.lower() not in (".html", ".htm", ".csv"):
        raise InputError(
            f"--output {output}: end the name in .html for a page or .csv for a table."
        )
    if output and output.is_dir():
        raise InputError(f"--output {output} is a folder. Name a file.")

    from hpcdl.base import files
    from hpcdl.dashboard import export
    from hpcdl.runs import catalog

    found = catalog.find_all(runs)
    if tensorboard:
        export.write_events(found, tensorboard)
        print(tensorboard)
    if output is None:
        return
    export.make_folder(output.parent, "--output")
    if output.suffix.lower() != ".csv":
        from hpcdl.dashboard.page import offline_page

        files.write_text(output, offline_page(found))
    elif not export.write_csv(found, output):
        warn("no metrics have been written yet, so the table has only its header.")
    print(output)
