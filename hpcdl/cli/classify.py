"""`hpcdl classify`"""

import json

import click

from hpcdl.base.log import note
from hpcdl.cli import options


@click.command("classify")
@click.argument("table", metavar="FEATURES", help="From `hpcdl features`.")
@click.option(
    "--features", required=True, metavar="COLUMNS", help="The columns to use: fc8, or fc7,fc8."
)
@click.option("--label", default="label", metavar="COLUMN", help="The column to predict.")
@click.option("--output", "-o", metavar="FILE", help="Default: FEATURES.classifier.json.")
@click.option(
    "--held-out",
    type=click.FloatRange(0.01, 0.99),
    default=0.2,
    metavar="SHARE",
    help="The share of rows kept for scoring.",
)
@click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N", help="Chooses those rows."
)
@options.as_json
def command(
    table: str,
    features: str,
    label: str,
    output: str | None,
    held_out: float,
    seed: int,
    as_json: bool,
) -> None:
    """Fit a logistic regression to extracted features.

    It saves the classifier, and prints its held-out accuracy.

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
