"""The command tree, and running a command without starting a process."""

import click
from click.testing import CliRunner

from hpcdl.cli.app import app


def walk(command=app, name="hpcdl"):
    yield name, command
    if isinstance(command, click.Group):
        for word in command.list_commands(None):
            yield from walk(command.get_command(None, word), f"{name} {word}")


COMMANDS = dict(walk())


def in_process(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), **options)
