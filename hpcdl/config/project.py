"""Reading hpcdl.yaml. Its values stand for typed flags, so each stays text, exactly as written."""

from pathlib import Path
from typing import Any

from ruamel.yaml import MappingNode, Node, SequenceNode

from hpcdl.base.documents import Document, _compose, parse_yaml
from hpcdl.base.errors import InputError
from hpcdl.base.text import read_text


def read_project(path: Path) -> Document:
    text, document = read_text(path, "project file"), Document(str(path), {})
    values = parse_yaml(text, str(path), document.places)  # which checks it, and its size
    if values is not None and not isinstance(values, dict):
        raise InputError(f"{path}: write 'key: value' lines, such as 'gpus: 4'.")
    if values:
        document.values = _as_written(_compose(text.replace("\xa0", " ")))
    return document


def _as_written(node: Node) -> Any:
    """YAML would make 3.1 of the version 3.10, and 0.001 of 1e-3."""
    if isinstance(node, SequenceNode):
        return [_as_written(item) for item in node.value]
    if not isinstance(node, MappingNode):
        return None if str(node.tag).endswith(":null") else node.value
    values = {key.value: _as_written(item) for key, item in node.value}
    merged = values.pop("<<", [])
    for defaults in merged if isinstance(merged, list) else [merged]:
        values = defaults | values
    return values
