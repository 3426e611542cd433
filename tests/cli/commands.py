"""The command tree, and running a command without starting a process."""

from typer.main import get_command
from typer.testing import CliRunner

from hpcdl.cli.app import build_app

APP = build_app()


def walk(command, name):
    yield name, command
    for word, child in getattr(command, "commands", {}).items():
        yield from walk(child, f"{name} {word}")


COMMANDS = dict(walk(get_command(APP), "hpcdl"))


def in_process(*arguments):
    return CliRunner().invoke(APP, list(map(str, arguments)))
