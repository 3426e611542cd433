"""`hpcdl data`"""

import json
import re
from typing import Any

import click

from hpcdl.base.errors import InputError
from hpcdl.base.log import note
from hpcdl.cli import options

MAX_SIDE_PIXELS = 16_384
MAX_LABELS_SHOWN = 20

_data = click.argument("data", help="A known data set, a path or a URL.")
_output = click.argument("output", required=False, help="A new folder or URL.")
_output_flag = click.option(
    "--output", "-o", "output_flag", metavar="OUTPUT", help="The same as the argument."
)


@click.group("data")
def command() -> None:
    """Get, pack, split and look at data sets.

    \b
    Example:
      hpcdl data get fashion-mnist
    """


@command.command()
@click.argument("name", help="mnist, fashion-mnist, cifar10 or imdb.")
@click.option("--mirror", metavar="URL|DIR", help="A URL or folder that holds the same files.")
def get(name: str, mirror: str | None) -> None:
    """Download a data set, and print its folder.

    It goes in $HPCDL_DATA, or else ~/.local/share/hpcdl/data, unless it is there already.

    \b
    Example:
      hpcdl data get cifar10
    """
    from hpcdl.data import download

    print(download.get(name, mirror))


@command.command()
@click.argument("images", help="A folder with a folder for each class, or a labels file.")
@_output
@_output_flag
@click.option("--labels", metavar="FILE", help="An image's name and label on each line.")
@click.option("--resize", metavar="SIZE", help="256, or HEIGHTxWIDTH.")
@click.option("--color/--gray", default=None, help="Default: as the images are.")
@click.option("--encode", metavar="png|jpeg", help="In place of raw pixels: smaller, but slower.")
@click.option(
    "--shuffle/--no-shuffle",
    default=None,
    help="Default: shuffle class folders, and keep a labels file's order.",
)
@click.option(
    "--classes", metavar="FILE", help="Class names in order: the training set's classes.txt."
)
@click.option("--workers", type=click.IntRange(1), metavar="N", help="Default: one per core.")
@options.as_json
def pack(
    images: str,
    output: str | None,
    output_flag: str | None,
    resize: str | None,
    as_json: bool,
    **packing: Any,
) -> None:
    """Pack images into an LMDB, which Caffe reads too.

    \b
    Example:
      hpcdl data pack photos/train train_lmdb --resize 256
    """
    from hpcdl.api.data import pack_images

    if not (target := _one_output(output, output_flag)):
        raise InputError("say where to write: add --output FOLDER.")
    packed = pack_images(images, target, size=_size(resize), **packing)
    if as_json:
        keys = ("output", "samples", "unreadable", "classes")
        print(json.dumps({key: getattr(packed, key) for key in keys}))
    else:
        print(f"{packed.output}: {packed.samples:,} images in {packed.distinct_labels:,} classes")


@command.command()
@_data
@_output
@click.option(
    "--parts",
    type=click.IntRange(1, 99_999),
    required=True,
    metavar="N",
    help="Best a multiple of the nodes.",
)
@_output_flag
def split(data: str, output: str | None, parts: int, output_flag: str | None) -> None:
    """Cut an LMDB or a text file into parts.

    They go in OUTPUT, or else beside it.

    \b
    Example:
      hpcdl data split train_lmdb train_parts --parts 8
    """
    from hpcdl.api.data import split_data

    folder, sizes = split_data(data, _one_output(output, output_flag), parts=parts)
    print(f"{folder}: {sum(sizes):,} samples in {len(sizes):,} parts")


@command.command()
@_data
@click.argument("output", required=False, help="Default: mean.binaryproto.")
@_output_flag
def mean(data: str, output: str | None, output_flag: str | None) -> None:
    """Write the mean image, and print each channel's mean.

    The image is for mean_file, and the numbers are for mean_value.

    \b
    Example:
      hpcdl data mean train_lmdb --output mean.binaryproto
    """
    from hpcdl.config import urls
    from hpcdl.data.survey import source_of, write_mean

    target = urls.resolve(_one_output(output, output_flag) or "mean.binaryproto")
    image = write_mean(source_of(data), target)
    note(f"wrote {target}")
    for value in image.mean(axis=(1, 2)):
        print(f"mean_value: {value:.3f}")


@command.command()
@_data
@click.option("--test", is_flag=True, help="A known set's test half.")
@options.as_json
def info(data: str, test: bool, as_json: bool) -> None:
    """Show a data set's format, size, shapes and labels.

    \b
    Example:
      hpcdl data info fashion-mnist-sample
    """
    from hpcdl.data.survey import describe, source_of

    facts = describe(source_of(data, "test" if test else "train"))
    if as_json:
        print(json.dumps(facts))
        return
    for key in ("path", "kind", "parts", "samples"):
        print(f"{key:8} {facts[key]}")
    if facts["shapes"]:
        print("shapes  ", ", ".join("x".join(map(str, shape)) for shape in facts["shapes"]))
    counts = [f"{label}: {count}" for label, count in facts["labels"].items()]
    if len(counts) > MAX_LABELS_SHOWN:
        counts[MAX_LABELS_SHOWN:] = [f"and {len(counts) - MAX_LABELS_SHOWN} more"]
    scope = f" (in {facts['surveyed']} samples)" if facts["surveyed"] < facts["samples"] else ""
    print(f"labels   {', '.join(counts)}{scope}")


@command.command()
@click.argument("data", help="Training text: 'label<TAB>text' lines, or parts.")
@click.option(
    "--size",
    type=click.IntRange(3),
    default=20_000,
    metavar="N",
    help="The Embed layer's input_dim.",
)
@click.option("--output", "-o", metavar="DIR", help="Default: beside the text.")
def dictionary(data: str, size: int, output: str | None) -> None:
    """Write dictionary.txt and labels.txt for text classification.

    \b
    Example:
      hpcdl data dictionary reviews/train.tsv
    """
    from hpcdl.api.data import make_dictionary

    made = make_dictionary(data, output, size=size)
    print(f"{made.words_file}: {made.words:,} words")
    print(f"{made.labels_file}: {len(made.labels):,} labels")


def _one_output(argument: str | None, flag: str | None) -> str | None:
    if argument and flag:
        raise InputError("the output is given twice, as an argument and as --output. Keep one.")
    return argument or flag


def _size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    sides = re.fullmatch(r"([1-9]\d{0,4})(?:[xX,]([1-9]\d{0,4}))?", text)
    size = (int(sides[1]), int(sides[2] or sides[1])) if sides else None
    if size is None or max(size) > MAX_SIDE_PIXELS:
        raise InputError(
            f"--resize cannot be '{text}'. Write 256 or 240x320, at most {MAX_SIDE_PIXELS} a side."
        )
    return size
