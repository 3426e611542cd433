"""Reading and writing solver files."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import msgspec
import yaml

from hpcdl.config.caffe_schema import enum_name
from hpcdl.config.documents import Document, parse_yaml, read_yaml
from hpcdl.config.prototxt import MAX_PROTOTXT_BYTES, entries, parse_prototxt
from hpcdl.config.solver import IDLE_KEYS, NET_KEYS, Solver, SolverType
from hpcdl.config.text import read_text
from hpcdl.errors import InputError

_LISTS = ("stepvalue", "test_iter", "test_net", "test_net_param", "test_state", "weights")
_ALTERNATIVES = (NET_KEYS, ("max_iter", "epochs"))  # `--set` of one removes the others


@dataclass(frozen=True)
class SolverFile:
    path: Path
    solver: Solver
    document: Document

    @property
    def warnings(self) -> list[str]:
        defaults = Solver()
        return [
            f"{self.document.place(key)}: {key} has no effect here.{advice}"
            for key, advice in IDLE_KEYS.items()
            if getattr(self.solver, key) != getattr(defaults, key)
        ]


def read_solver(path: Path, overrides: Sequence[str] = ()) -> SolverFile:
    """`overrides` are `key=value`, with a YAML value. The nets are not read."""
    is_yaml = path.suffix.lower() in (".yaml", ".yml", ".json")
    document = read_yaml(path, "solver file") if is_yaml else _read_prototxt(path)
    for override in overrides:
        _override(document, override)
    _normalise(document)
    solver = document.to(Solver)
    for key, problem in solver.problems().items():
        raise InputError(f"{document.place(key)}: {problem}")
    if "base_lr" not in document.values:
        raise InputError(f"{path}: there is no learning rate. Add one, such as base_lr: 0.01.")
    return SolverFile(path.absolute(), solver, document)


def solver_yaml(solver: Solver) -> str:
    values = {"base_lr": solver.base_lr} | msgspec.to_builtins(solver)
    ordered = {key: values[key] for key in solver.__struct_fields__ if key in values}
    return yaml.dump(ordered, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> Any:
        style = "|" if "\n" in value else "'" if tag.endswith("str") and value[:1] < "A" else style
        return super().represent_scalar(tag, value, style)


def _read_prototxt(path: Path) -> Document:
    text = read_text(path, "solver file", max_bytes=MAX_PROTOTXT_BYTES)
    found = list(entries(text))
    if any(entry.name in ("layer", "layers") for entry in found):
        raise InputError(f"{path} is a net, not a solver. Give the solver file that names it.")
    document = Document(str(path), _plain(parse_prototxt(text, "SolverParameter", str(path))))
    document.places = {entry.name: f"{path}:{entry.line}" for entry in reversed(found)}
    for key in ("net_param", "train_net_param", "test_net_param"):
        blocks = [entry for entry in found if entry.name == key and entry.body is not None]
        texts = [textwrap.dedent(entry.body or "") for entry in blocks]
        if blocks:
            document.values[key] = texts if key in _LISTS else texts[0]
        for index, entry in enumerate(blocks):
            document.places[f"{key}[{index}]"] = f"{path}:{entry.line}"
    return document


def _plain(message: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for field, value in message.ListFields():
        repeated = hasattr(value, "append")
        if field.name.endswith("net_param"):
            continue  # kept as text
        if field.enum_type:
            values[field.name] = enum_name(message, field.name)
        elif field.message_type:
            values[field.name] = list(map(_plain, value)) if repeated else _plain(value)
        else:
            values[field.name] = list(value) if repeated else value
    return values


def _override(document: Document, override: str) -> None:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not (key and equals):
        raise InputError(f"--set {override}: write it as key=value, such as base_lr=0.01.")
    *parents, name = key.split(".")
    values = document.values
    for parent in parents:
        if not isinstance(values.get(parent), dict):
            values[parent] = {}
        values = values[parent]
    for group in _ALTERNATIVES:
        for other in group if key in group else ():
            values.pop(other, None)
    if key in ("stepvalue", "test_iter") and "," in text and "[" not in text:
        text = f"[{text}]"
    values[name] = parse_yaml(text, f"--set {key}")
    document.places = {k: v for k, v in document.places.items() if not k.startswith(f"{key}[")}
    document.places[key] = f"--set {key}"


def _normalise(document: Document) -> None:
    """Accept one value for a list of one, any case in a name, and the old `solver_type`."""
    values = document.values
    if "solver_type" in values:
        old = values.pop("solver_type")
        if "type" in values and not document.place("type").startswith("--set"):
            raise InputError(
                f"{document.place('solver_type')}: solver_type repeats type. Keep one."
            )
        values.setdefault("type", old)
    if isinstance(kind := values.get("type"), str):
        values["type"] = {name.upper(): name for name in get_args(SolverType)}.get(
            kind.upper(), kind
        )
    if isinstance(mode := values.get("solver_mode"), str):
        values["solver_mode"] = mode.upper()
    for key in _LISTS:
        if key in values and not isinstance(values[key], list):
            values[key] = [] if values[key] is None else [values[key]]
    for state in [values.get("train_state"), *values.get("test_state", [])]:
        if isinstance(state, dict) and isinstance(state.get("stage"), str):
            state["stage"] = [state["stage"]]
