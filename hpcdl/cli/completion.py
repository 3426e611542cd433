"""Completion of commands and flags in bash, zsh and fish."""

import os
import shlex
import sys
from pathlib import Path

import click
from click.shell_completion import (
    BashComplete,
    CompletionItem,
    FishComplete,
    ShellComplete,
    ZshComplete,
    split_arg_string,
)

from hpcdl.base.errors import InputError
from hpcdl.base.files import write_text

_COMPLETERS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}
_SCRIPT_FILES = {
    "bash": ".bash_completions/hpcdl.sh",
    "zsh": ".zfunc/_hpcdl",
    "fish": ".config/fish/completions/hpcdl.fish",
}


def current_shell() -> str:
    """The one that this command was typed in, or else the login shell."""
    import psutil

    names = (parent.name() for parent in psutil.Process().parents())
    login_shell = Path(os.environ.get("SHELL", "")).name
    shell = next((name for name in names if name in _COMPLETERS), login_shell)
    if shell not in _COMPLETERS:
        raise InputError("completion is for bash, zsh and fish. Run this in one of them.")
    return shell


def script(app: click.Command, shell: str) -> str:
    completer = _completer(app, shell)
    text = completer.source_template % completer.source_vars()
    return text.replace(" -o nosort", "")  # bash before 4.4, as on CentOS 7, refuses it


def install(app: click.Command, shell: str) -> Path:
    """Write the script, and have each new shell load it."""
    path = Path.home() / _SCRIPT_FILES[shell]
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, script(app, shell))
    if shell == "bash":
        quoted = str(path).replace("'", "'\\''")  # always in quotes, as version 0.1.0 wrote it
        _append_once(Path.home() / ".bashrc", f"source '{quoted}'")
    elif shell == "zsh":
        _append_once(Path.home() / ".zshrc", "fpath+=~/.zfunc; autoload -Uz compinit; compinit")
    return path


def answer(app: click.Command, instruction: str) -> None:
    """Reply to a press of Tab. Where hpcdl has nothing to offer, the shell offers files."""
    if instruction.startswith("complete_"):
        _answer_typer_script(app, instruction.removeprefix("complete_"))
        return
    completer = _completer(app, instruction.removesuffix("_complete"))
    words, start = completer.get_completion_args()
    items = completer.get_completions(words, start) or [CompletionItem(start, type="file")]
    print(*map(completer.format_completion, items), sep="\n")


def _answer_typer_script(app: click.Command, shell: str) -> None:
    """The scripts that version 0.1.0 installed speak Typer's protocol."""
    completer = _completer(app, shell)
    if shell == "bash":
        words, start = completer.get_completion_args()
    else:
        line = os.environ["_TYPER_COMPLETE_ARGS"]
        words = split_arg_string(line)[1:]
        start = words.pop() if words and not line.endswith(" ") else ""
    found = [item.value for item in completer.get_completions(words, start) if item.type == "plain"]
    if shell == "zsh":
        print(f"compadd -- {shlex.join(found)}" if found else "_files")
    elif os.environ.get("_TYPER_COMPLETE_FISH_ACTION") == "is-args":
        sys.exit(0 if found else 1)
    else:
        print(*found, sep="\n")


def _completer(app: click.Command, shell: str) -> ShellComplete:
    if shell not in _COMPLETERS:
        raise InputError(f"completion is for bash, zsh and fish, not {shell!r}.")
    return _COMPLETERS[shell](app, {}, "hpcdl", "_HPCDL_COMPLETE")


def _append_once(path: Path, line: str) -> None:
    """In place, because a start-up file is often a link into a folder of dotfiles."""
    if not path.exists() or os.fsencode(line) not in path.read_bytes():
        with path.open("ab") as file:
            file.write(os.fsencode(f"\n{line}\n"))
