"""The `hpcdl` command: its subcommands, and what becomes of an error."""

import atexit
import gc
import os
import re
import sys
from importlib import import_module
from typing import Annotated

import typer

from hpcdl.base.errors import reported_errors

# Each is hpcdl/cli/<name>.py, with a function or a Typer group called `command`.
COMMANDS: list[str] = [
    "init",
    "inspect",
    "convert",
    "submit",
    "run",
    "status",
    "logs",
    "wait",
    "cancel",
    "resume",
    "why",
    "dashboard",
    "report",
    "train",
    "test",
    "time",
    "site",
    "topo",
    "doctor",
    "data",
    "features",
    "classify",
    "setup",
    "spark",
    "scale",
]

# Caffe's tool spells its flags with one dash.
_CAFFE_COMMANDS = ("train", "test", "time")
_CAFFE_FLAG = re.compile(
    r"^-(solver|model|weights|snapshot|gpu|iterations|phase|stage|level)(?==|$)"
)


def _options(
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks.")] = False,
) -> None:
    """Take a deep-learning job from a laptop to any batch cluster with one command.

    \b
    Example:
      hpcdl init tutorial
      hpcdl submit --gpus 4 --solver lenet_solver.yaml
      hpcdl status
    """


def build_app(only: str | None = None) -> typer.Typer:
    """The whole command, or for a quick start just the subcommand `only`."""
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name in [only] if only in COMMANDS else COMMANDS:
        command = import_module(f"hpcdl.cli.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    gc.set_threshold(50_000)  # imports make no garbage, so looking for it only slows the start
    atexit.register(gc.freeze)  # and the exit
    arguments = sys.argv[1:]
    ours = arguments.index("--") if "--" in arguments else len(arguments)
    if "--debug" in arguments[:ours]:  # accepted anywhere, and passed on to the ranks
        arguments.remove("--debug")
        os.environ["HPCDL_DEBUG"] = "1"
    if arguments and arguments[0] in _CAFFE_COMMANDS:
        arguments = [_CAFFE_FLAG.sub(r"-\g<0>", word) for word in arguments]
    with reported_errors():
        build_app(arguments[0] if arguments else None)(arguments, prog_name="hpcdl")
