"""hpcdl classify: fit a logistic regression to extracted features."""

import json
from typing import Annotated

import typer

from hpcdl.base.log import note
from hpcdl.cli.options import Json


def command(
    table: Annotated[str, typer.Argument(metavar="FEATURES", help="From `hpcdl features`.")],
    features: Annotated[str, typer.Option(help="The columns to use: fc8, or fc7,fc8.")],
    label: Annotated[str, typer.Option(help="The column to predict.")] = "label",
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="Default: FEATURES.classifier.json.")
    ] = None,
    held_out: Annotated[
        float, typer.Option(min=0.01, max=0.99, help="The share of rows kept for scoring.")
    ] = 0.2,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Chooses those rows.")] = 0,
    as_json: Json = False,
) -> None:
    """Fit a logistic regression to features, save it, and print its held-out accuracy.

    \b
    Example:
      hpcdl classify features.parquet --features fc8
    """
    from hpcdl.config import urls
    from hpcdl.features.classifier import classify

    source = urls.resolve(table)
    target = urls.resolve(output or f"{source}.classifier.json")
    columns = [name.strip() for name in features.split(",")]
    result = classify(source, columns, label, target, held_out=held_out, seed=seed)
    if as_json:
        print(json.dumps({**result, "output": target}))
        return
    note(f"wrote {target}")
    print(
        f"accuracy {result['accuracy']:.4f} on {result['held_out_samples']:,} held-out samples "
        f"(the commonest class alone: {result['majority_accuracy']:.4f})"
    )
