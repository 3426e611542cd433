"""YAML files -> typed values, with errors that name the line and the fix."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from hpcdl.base.errors import InputError, suggest
from hpcdl.base.text import read_text

MAX_DEPTH = 32
MAX_VALUES = 20_000

T = TypeVar("T")


@dataclass
class Document:
    """A mapping, and where each dotted key (`data.train`, `queues[0].name`) was written."""

    source: str
    values: dict[str, Any]
    places: dict[str, str] = field(default_factory=dict)

    def place(self, key: str) -> str:
        while key and key not in self.places:
            key = key[: max(key.rfind("."), key.rfind("["), 0)]
        return self.places.get(key, self.source)

    def to(self, model: type[T]) -> T:
        """Validate as a msgspec Struct. A ValueError in `__post_init__` is reported too."""
        self._refuse_unknown_keys(self.values, msgspec.inspect.type_info(model), "")
        try:
            return msgspec.convert(self.values, model, strict=False)
        except msgspec.ValidationError as error:
            problem, _, location = str(error).partition(" - at `$")
            key = location.rstrip("`").lstrip(".")
            problem = problem.replace("Object missing required field", "missing key")
            problem = (problem[0].lower() + problem[1:]).replace("`", "'").rstrip(".")
            subject = f"{key}: " if key else ""
            raise InputError(f"{self.place(key)}: {subject}{problem}.") from None

    def _refuse_unknown_keys(self, value: object, kind: msgspec.inspect.Type, key: str) -> None:
        kinds = msgspec.inspect
        if isinstance(kind, kinds.UnionType):
            for member in kind.types:
                self._refuse_unknown_keys(value, member, key)
        elif isinstance(kind, kinds.StructType) and isinstance(value, dict):
            fields = {item.encode_name: item.type for item in kind.fields}
            for name, item in value.items():
                inner = f"{key}.{name}".lstrip(".")
                if name not in fields:
                    raise InputError(
                        f"{self.place(inner)}: unknown key '{inner}'. {suggest(name, fields)}"
                    )
                self._refuse_unknown_keys(item, fields[name], inner)
        elif isinstance(kind, kinds.DictType) and isinstance(value, dict):
            for name, item in value.items():
                self._refuse_unknown_keys(item, kind.value_type, f"{key}.{name}")
        elif isinstance(kind, kinds.CollectionType) and isinstance(value, list):
            for index, item in enumerate(value):
                self._refuse_unknown_keys(item, kind.item_type, f"{key}[{index}]")
        elif isinstance(kind, kinds.LiteralType) and _is_word(value) and value not in kind.values:
            hint = suggest(str(value), map(str, kind.values))
            raise InputError(f"{self.place(key)}: {key} cannot be '{value}'. {hint}")


def _is_word(value: object) -> bool:
    return isinstance(value, str) and not value.isdigit()


def read_yaml(path: Path, what: str) -> Document:
    document = Document(str(path), {})
    values = parse_yaml(read_text(path, what), str(path), document.places)
    if not isinstance(values, dict):
        raise InputError(f"{path}: a {what} is a list of 'key: value' lines, and this has none.")
    document.values = values
    return document


def parse_yaml(text: str, source: str, places: dict[str, str] | None = None) -> Any:
    """Plain values from YAML text; `places` is filled with each key's `source:line`."""
    text = text.replace("\u00a0", " ")  # pasted from a web page
    # YAML forbids tabs here, but editors insert them.
    text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(4), text)
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        builder = _Builder(loader, source, {} if places is None else places)
        return None if node is None else builder.build(node, "", 0)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{source}:{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from None


class _Loader(yaml.SafeLoader):
    """YAML 1.2's numbers: `1e-3` is a float, while `1:30:00` and `2024-01-01` stay text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [pair for pair in pairs if pair[0].endswith(("bool", "null", "merge"))]
        for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ValueError(f"nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        while self.peek() == "\t":
            self.forward()
            super().scan_to_next_token()


_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]{0,30})")
_FLOAT = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")


@dataclass
class _Builder:
    loader: _Loader
    source: str
    places: dict[str, str]
    count: int = 0

    def build(self, node: yaml.Node, key: str, depth: int) -> Any:
        self.count += 1
        if self.count > MAX_VALUES or depth > MAX_DEPTH:  # aliases can multiply a small file
            raise ValueError(f"more than {MAX_VALUES} values, or nested over {MAX_DEPTH} deep")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, f"{key}[{i}]", depth + 1) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode) and node.style is None:
            if _INTEGER.fullmatch(node.value):
                return int(node.value)
            if _FLOAT.fullmatch(node.value):
                return float(node.value)
        return self.loader.construct_object(node)

    def _mapping(self, node: yaml.MappingNode, key: str, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        values: dict[str, Any] = {}
        for name_node, value_node in node.value:
            place = f"{self.source}:{name_node.start_mark.line + 1}"
            if not isinstance(name_node, yaml.ScalarNode):
                raise InputError(f"{place}: a key must be a word. Quote text that has {{ or [.")
            name = name_node.value
            inner = f"{key}.{name}".lstrip(".")
            if name in values:
                raise InputError(f"{place}: '{inner}' is given twice. Keep one.")
            self.places[inner] = place
            value = self.build(value_node, inner, depth + 1)
            if name == "<<" and isinstance(value, dict):
                merged |= value
            else:
                values[name] = value
        return merged | values
