"""The `hpcdl` command: its subcommands, and what becomes of an error."""

import atexit
import gc
import os
import re
from importlib import import_module
from typing import Any

import click

from hpcdl import __version__
from hpcdl.base.errors import EXIT_INTERRUPTED, reported_errors
from hpcdl.cli import COMMANDS

# Caffe's tool spells its flags with one dash.
_CAFFE_COMMANDS = ("train", "test", "time")
_CAFFE_FLAG = re.compile(
    r"^-(solver|model|weights|snapshot|gpu|iterations|phase|stage|level)(?==|$)"
)


class LazyCommands(click.Group):
    """Imports only the subcommand that is used, for a quick start."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"hpcdl.cli.{cmd_name}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if (host := ctx.params.get("remote")) and not ctx.resilient_parsing:
            from hpcdl.remote import call, route  # for a program that embeds this command

            if route.host_for(host, args) and route.runs_there(args):
                ctx.exit(call.forward(host, args))
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand as error:  # click suggests only among those that are loaded
            raise click.NoSuchCommand(error.command_name, possibilities=COMMANDS, ctx=ctx) from None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # click would exit with 1, which means that the job failed
            ctx.exit(EXIT_INTERRUPTED)


def _show_completion(ctx: click.Context, _: click.Parameter, is_given: bool) -> None:
    if is_given and not ctx.resilient_parsing:
        from hpcdl.cli import completion

        print(completion.script(ctx.command, completion.current_shell()), end="")
        ctx.exit()


def _install_completion(ctx: click.Context, _: click.Parameter, is_given: bool) -> None:
    if is_given and not ctx.resilient_parsing:
        from hpcdl.cli import completion

        shell = completion.current_shell()
        print(f"{shell} completion installed in {completion.install(ctx.command, shell)}")
        print("It works in each terminal that you open from now on.")
        ctx.exit()


@click.group(
    cls=LazyCommands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "show_default": True,
    },
)
@click.version_option(__version__, message="hpcdl %(version)s")
@click.option("--remote", metavar="HOST", help="Do it on this cluster, through ssh.")
@click.option("--debug", is_flag=True, expose_value=False, help="Show tracebacks.")
@click.option(
    "--install-completion",
    is_flag=True,
    expose_value=False,
    callback=_install_completion,
    help="Install completion for the current shell.",
)
@click.option(
    "--show-completion",
    is_flag=True,
    expose_value=False,
    callback=_show_completion,
    help="Print the completion script for the current shell.",
)
def app(remote: str | None) -> None:
    """Take a deep-learning job from a laptop to any batch cluster with one command.

    \b
    Example:
      hpcdl init tutorial
      hpcdl submit --gpus 4 --solver lenet_solver.yaml
      hpcdl status

    From a laptop, write `hpcdl --remote HOST submit ...`, or set $HPCDL_REMOTE.
    """


def build_app(only: str | None = None) -> click.Group:
    """The command, to call or embed. Subcommands load on demand, whichever `only` names."""
    return app


def main() -> None:
    """What release 0.1.0's `hpcdl` script calls."""
    from hpcdl.__main__ import main

    main()


def run(arguments: list[str], host: str | None = None) -> None:
    gc.set_threshold(50_000)  # imports make no garbage, so looking for it only slows the start
    atexit.register(gc.freeze)  # and the exit, by half a second after torch
    if arguments and arguments[0] in _CAFFE_COMMANDS:
        arguments = [_CAFFE_FLAG.sub(r"-\g<0>", word) for word in arguments]
    with reported_errors():
        if "complete" in (instruction := os.environ.get("_HPCDL_COMPLETE", "")):
            from hpcdl.cli import completion

            completion.answer(app, instruction)
        else:
            app([*(["--remote", host] if host else []), *arguments], prog_name="hpcdl")
