"""Prototxt -> messages, with errors that name the line and the fix."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from hpcdl.base.errors import InputError, suggest
from hpcdl.config.caffe.layer_types import check_layer_type
from hpcdl.config.caffe.schema import message_class

# A 1,000-layer ResNet is under 1 MiB. Depth needs no limit: no message contains itself.
MAX_PROTOTXT_BYTES = 4 << 20

_TOKEN = re.compile(
    r"""#.*|"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?|(\w+)(?=\s*[:{<])|\w+|[{}<>]"""
)
_LAYER_TYPE = re.compile(r"""type\s*:\s*["']([^"'\n]+)""")


class Entry(NamedTuple):
    """A field as written. `body` is the text between its braces, or None for a plain value."""

    name: str
    line: int
    body: str | None = None


def parse_prototxt(text: str, kind: str, source: str, first_line: int = 1) -> Any:
    """The message of class `kind` in `text`, which begins at `first_line` of `source`."""
    from google.protobuf import text_format

    try:
        return text_format.Parse(text, message_class(kind)())
    except text_format.ParseError as error:
        line = error.GetLine() or text.rstrip().count("\n") + 1
        place = f"{source}:{line + first_line - 1}"
        if '"caffe.LayerParameter" has no field' in str(error):
            _blame_layer_type(text, line, place)
        raise InputError(f"{place}: {_explain(str(error))}") from None


def entries(text: str, first_line: int = 1) -> Iterator[Entry]:
    """The outermost fields in order, with their lines, which protobuf's parser does not keep."""
    depth, line, counted, name, opened = 0, first_line, 0, "", 0
    for token in _TOKEN.finditer(text):
        if depth == 0 and (token[1] or token[0] in "{<"):
            line += text.count("\n", counted, token.start())
            counted = token.start()
        if token[0] in "{<":
            opened = opened if depth else token.end()
            depth += 1
        elif token[0] in "}>":
            depth -= 1
            if depth == 0:
                yield Entry(name, line, text[opened : token.start()])
        elif depth == 0 and token[1]:
            name = token[1]
            yield Entry(name, line)


def _blame_layer_type(text: str, line: int, place: str) -> None:
    """A fork's `norm_param` is unknown because its layer is: that is the news."""
    blocks = [entry for entry in entries(text) if entry.body and entry.line <= line]
    if blocks and blocks[-1].name == "layer":
        body = blocks[-1].body or ""
        for entry in entries(body):
            if entry.name == "type":
                written = _LAYER_TYPE.search(body.split("\n")[entry.line - 1])
                if written:
                    check_layer_type(written[1], place)
                return


def _explain(message: str) -> str:
    if found := re.search(r'type "caffe\.(\w+)" has no field named "(.{1,80}?)"?\.?$', message):
        fields = message_class(found[1]).DESCRIPTOR.fields_by_name
        block = f" in {found[1]}" if found[1].endswith("_param") else ""
        return f"unknown field '{found[2]}'{block}. {suggest(found[2], fields)}"
    if found := re.search(
        r'type "caffe\.(\w+)\.(\w+)_values" has no value \w+ (.{0,80})\.', message
    ):
        values = message_class(found[1]).DESCRIPTOR.fields_by_name[found[2]].enum_type
        hint = suggest(found[3].strip("\"'"), values.values_by_name)
        quotes = " Write it without quotes." if found[3].startswith(("'", '"')) else ""
        return f"{found[2]} cannot be {found[3] or 'empty'}. {hint}{quotes}"
    if found := re.search(r'should not have multiple "(\w+)" fields', message):
        return f"'{found[1]}' is given twice. Keep one."
    if re.search(r'Expected "[}>]"\.$', message):
        return "the file ends inside a block. Add the missing '}', or copy the file again."
    problem = re.sub(r"^\d+(:\d+)? : ('.*': )?", "", message)[:120].rstrip(". ")
    return f"not valid prototxt: {problem}. Check this line and the one before."
