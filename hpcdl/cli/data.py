"""hpcdl data: get, pack, split and look at data sets."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from hpcdl.base.errors import InputError
from hpcdl.base.log import note, warn
from hpcdl.cli.options import Json

MAX_SIDE_PIXELS = 16_384
MAX_LABELS_SHOWN = 20

command = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Get, pack, split and look at data sets.\n\n\b\nExample:\n  hpcdl data get fashion-mnist",
)

Data = Annotated[str, typer.Argument(help="A known data set, a path or a URL.")]
OutputArgument = Annotated[str | None, typer.Argument(help="A new folder or URL.")]
OutputOption = Annotated[str | None, typer.Option("--output", "-o", help="The same as OUTPUT.")]


@command.command()
def get(
    name: Annotated[str, typer.Argument(help="mnist, fashion-mnist, cifar10 or imdb.")],
    mirror: Annotated[
        str | None, typer.Option(help="A URL or folder that holds the same files.")
    ] = None,
) -> None:
    """Download a data set, unless it is here already, and print its folder.

    It goes in $HPCDL_DATA, or else ~/.local/share/hpcdl/data.

    \b
    Example:
      hpcdl data get cifar10
    """
    from hpcdl.data import download

    print(download.get(name, mirror))


@command.command()
def pack(
    images: Annotated[
        str, typer.Argument(help="A folder with a folder for each class, or a labels file.")
    ],
    output: OutputArgument = None,
    output_option: OutputOption = None,
    labels: Annotated[
        str | None, typer.Option(help="A file with an image's name and label on each line.")
    ] = None,
    resize: Annotated[str | None, typer.Option(help="256, or HEIGHTxWIDTH.")] = None,
    color: Annotated[
        bool | None, typer.Option("--color/--gray", help="Default: as the images are.")
    ] = None,
    encode: Annotated[
        str | None, typer.Option(help="Store png or jpeg, not raw pixels: smaller, but slower.")
    ] = None,
    shuffle: Annotated[
        bool | None,
        typer.Option(help="Default: shuffle class folders, and keep a labels file's order."),
    ] = None,
    classes: Annotated[
        str | None, typer.Option(help="Class names in order: the training set's classes.txt.")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Default: one a core.")] = None,
    as_json: Json = False,
) -> None:
    """Pack images into an LMDB, which Caffe reads too.

    \b
    Example:
      hpcdl data pack photos/train train_lmdb --resize 256
    """
    from hpcdl.config import urls
    from hpcdl.data import image_lists
    from hpcdl.data import pack as packer
    from hpcdl.data.prefetch import process_cpus
    from hpcdl.data.text import read_numbering

    source, target, size = urls.resolve(images), _output(output, output_option), _size(resize)
    if encode not in (None, "png", "jpeg", "jpg"):
        raise InputError(f"--encode cannot be '{encode}'. Choose png or jpeg.")
    if not urls.exists(source):
        raise InputError(f"{source} does not exist. Check the path.")
    names = list(read_numbering(urls.resolve(classes), "class list")) if classes else []
    by_folder = not labels and (Path(source).is_dir() or bool(urls.names_in(source)))
    if by_folder:
        listed = image_lists.list_folder(source, names)
    elif labels:
        listed = image_lists.list_labels_file(urls.resolve(labels), source, names)
    else:
        listed = image_lists.list_labels_file(source, classes=names)
    packing = packer.Packing(
        size=size,
        color=color,
        encoding="jpeg" if encode == "jpg" else encode,
        shuffle=by_folder if shuffle is None else shuffle,
        workers=workers or len(process_cpus()),
    )
    packed = packer.pack(listed, target, packing)
    if len(packed.shapes) > 1:
        warn("the images differ in size, so the net must crop them. --resize gives them one size.")
    if packed.unreadable:
        warn(f"left out {len(packed.unreadable):,} unreadable images, named above.")
    if as_json:
        summary = {"samples": packed.samples, "unreadable": packed.unreadable}
        print(json.dumps({"output": target, **summary, "classes": listed.classes}))
    else:
        print(f"{target}: {packed.samples:,} images in {len(set(listed.labels)):,} classes")


@command.command()
def split(
    data: Data,
    parts: Annotated[int, typer.Option(min=1, max=99_999, help="Best a multiple of the nodes.")],
    output: OutputArgument = None,
    output_option: OutputOption = None,
) -> None:
    """Cut an LMDB or a text file into parts, in OUTPUT or else beside it.

    \b
    Example:
      hpcdl data split train_lmdb train_parts --parts 8
    """
    from hpcdl.data import split as splitter
    from hpcdl.data.survey import source_of

    source = source_of(data).path
    target = _output(output, output_option, f"{source}_parts")
    counts = splitter.split(source, target, parts)
    print(f"{target}: {sum(counts):,} samples in {len(counts):,} parts")


@command.command()
def mean(
    data: Data,
    output: Annotated[str | None, typer.Argument(help="Default: mean.binaryproto.")] = None,
    output_option: OutputOption = None,
) -> None:
    """Write the mean image, for mean_file, and print each channel's mean, for mean_value.

    \b
    Example:
      hpcdl data mean train_lmdb --output mean.binaryproto
    """
    from hpcdl.data.survey import source_of, write_mean

    target = _output(output, output_option, "mean.binaryproto")
    image = write_mean(source_of(data), target)
    note(f"wrote {target}")
    for value in image.mean(axis=(1, 2)):
        print(f"mean_value: {value:.3f}")


@command.command()
def info(
    data: Data,
    test: Annotated[bool, typer.Option("--test", help="A known set's test half.")] = False,
    as_json: Json = False,
) -> None:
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
def dictionary(
    data: Annotated[str, typer.Argument(help="Training text: 'label<TAB>text' lines, or parts.")],
    size: Annotated[int, typer.Option(min=3, help="The Embed layer's input_dim.")] = 20_000,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="A folder. Default: beside the text.")
    ] = None,
) -> None:
    """Write dictionary.txt and labels.txt for text classification.

    \b
    Example:
      hpcdl data dictionary reviews/train.tsv
    """
    from hpcdl.config import urls
    from hpcdl.config.datasets import DICTIONARY_FILE, LABELS_FILE
    from hpcdl.config.layouts import find_layout
    from hpcdl.data.scratch import local_file
    from hpcdl.data.text import write_dictionary

    source = urls.resolve(data)
    folder = urls.resolve(output) if output else urls.parent_of(source)
    targets = f"{folder}/{DICTIONARY_FILE}", f"{folder}/{LABELS_FILE}"
    for target in filter(urls.exists, targets):
        raise InputError(
            f"{target} already exists, and trained weights may depend on it. "
            "Remove it, or choose another --output."
        )
    words, labels = write_dictionary(map(local_file, find_layout(source).parts), *targets, size)
    print(f"{targets[0]}: {words:,} words\n{targets[1]}: {len(labels):,} labels")


def _output(argument: str | None, option: str | None, default: str | None = None) -> str:
    from hpcdl.config import urls

    if argument and option:
        raise InputError("the output is given twice, as an argument and as --output. Keep one.")
    if not (location := argument or option or default):
        raise InputError("say where to write: add --output FOLDER.")
    return urls.resolve(location)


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
