"""`hpcdl convert`"""

from pathlib import Path

import click

from hpcdl.base.log import note


@click.command("convert")
@click.argument("source", metavar="IN", help="Weights, or a solver file.")
@click.argument(
    "target",
    metavar="OUT",
    type=click.Path(path_type=Path),
    help="A .safetensors, .caffemodel or .yaml file.",
)
@click.option("--model", metavar="NET", help="The net: weights are checked, and get its shapes.")
def command(source: str, target: Path, model: str | None) -> None:
    """Convert weights, or a solver, to another format.

    Weights go between .caffemodel and .safetensors. A solver's .prototxt becomes YAML.

    \b
    Example:
      hpcdl convert lenet_iter_10000.caffemodel lenet.safetensors
    """
    from hpcdl.api.conversion import convert

    convert(source, target, model)
    note(f"wrote {target}")
