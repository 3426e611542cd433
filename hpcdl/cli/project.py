"""hpcdl.yaml as `submit` reads it. The keys are whatever flags that command has."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from hpcdl.base.documents import Document
from hpcdl.base.errors import InputError, suggest
from hpcdl.base.paths import working_folder
from hpcdl.config.project import read_project
from hpcdl.queueing.layers import Fields
from hpcdl.runs.request import Request, parse_assignments

_ONLY_TYPED = ("like", "preset", "without")
_PATH_METAVAR = re.compile("FILE|DIR|PATH|SCRIPT|IMAGE")


def parameters_by_key(command: click.Command) -> dict[str, click.Parameter]:
    own = (one for one in command.params if one.name not in _ONLY_TYPED)
    return {one.opts[0].lstrip("-"): one for one in own}


def read_layers(path: Path, preset: str | None, command: click.Command) -> tuple[Fields, Fields]:
    """The defaults and that preset, by the names of the command's parameters."""
    document = read_project(path)
    values = dict(document.values)
    values.pop("remote", None)
    presets = _mapping(document, "presets", values.pop("presets", None))
    if preset is not None and preset not in presets:
        raise InputError(f"{path} has no preset {preset!r}. {suggest(preset, presets)}")
    layers = {
        name: _layer(
            document, f"presets.{name}.", _mapping(document, f"presets.{name}", one), command
        )
        for name, one in presets.items()
    }
    return _layer(document, "", values, command), {} if preset is None else layers[preset]


def as_flags(fields: Mapping[str, Any], command: click.Command) -> str:
    """As they would be typed, less any secret."""
    from hpcdl.monitor.history import shown_words

    words = []
    for key, parameter in parameters_by_key(command).items():
        value = fields.get(parameter.name or "")
        if value is True:
            words.append(f"--{key}")
        elif value is not None and value is not False and key != "command":
            items = [f"{name}=***" for name in value] if isinstance(value, dict) else value
            for item in items if isinstance(items, list) else [items]:
                words += [f"--{key}", str(item)]
    return shown_words([*words, "--", *fields["command"]] if fields.get("command") else words)


def _mapping(document: Document, key: str, value: object) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise InputError(f"{document.place(key)}: write indented 'key: value' lines under {key}.")
    return value or {}


def _layer(document: Document, prefix: str, values: Fields, command: click.Command) -> Fields:
    parameters, fields = parameters_by_key(command), {}
    by_field = {one.name: one for one in parameters.values()}
    for key, value in values.items():
        place = document.place(prefix + key)
        parameter = parameters.get(key.lstrip("-").replace("_", "-")) or by_field.get(key)
        if prefix and key in ("remote", "presets"):
            raise InputError(f"{place}: '{key}' cannot be in a preset. Move it to the top level.")
        if parameter is None:
            hint = suggest(key, [*parameters, "remote", "presets"])
            raise InputError(f"{place}: unknown key '{key}'. {hint}")
        if (name := parameter.name or "") in fields:
            raise InputError(f"{place}: '{key}' is given twice. Keep one.")
        try:
            fields[name] = _converted(parameter, value, Path(document.source).parent)
            if name in Request.__struct_fields__ and fields[name] is not None:
                _check_alone(name, fields[name])
        except (InputError, click.BadParameter, ValueError) as error:
            raise InputError(f"{place}: {key}: {str(error).rstrip('.')}.") from None
    return fields


def _check_alone(name: str, value: Any) -> None:
    """What it must go with may come from another layer, so only its type and range count."""
    try:
        Request(**{name: value})
    except InputError as error:
        if re.search(r"cannot be|is not a|does not start", str(error)):
            raise


def _converted(parameter: click.Parameter, value: object, project: Path) -> Any:
    if value is None:
        return None
    if parameter.name == "command" and isinstance(value, str):
        value = shlex.split(value)
    is_list = parameter.multiple or parameter.nargs == -1
    if not is_list and not isinstance(value, str):
        raise InputError("give one value. Quote text that has { or [")
    texts = list(_texts(value, is_command=parameter.nargs == -1))
    if parameter.name == "env":
        return parse_assignments(texts)
    if parameter.name == "command":  # whose plain words may be folders' names by chance
        texts = [_from_here(text, project) if re.search("[./]", text) else text for text in texts]
    elif _PATH_METAVAR.search(parameter.metavar or ""):
        texts = [_from_here(text, project) for text in texts]
    items = [parameter.type.convert(text, None, None) for text in texts]
    return items if is_list else items[0]


def _texts(value: object, *, is_command: bool) -> Iterator[str]:
    if isinstance(value, dict) and not is_command:
        for name, item in value.items():
            yield f"{name}={'' if item is None else ','.join(_texts(item, is_command=True))}"
        return
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, str):
            raise InputError("give text, or a list of it. Quote text that has { or [")
        yield item


def _from_here(text: str, project: Path) -> str:
    """A path in the file is the project's, from whichever of its folders it is used."""
    name, equals, path = text.rpartition("=")
    is_relative = path and not os.path.isabs(path) and os.path.exists(project / path)
    if project == working_folder() or not is_relative:
        return text
    return name + equals + os.path.join(os.path.relpath(project, working_folder()), path)
