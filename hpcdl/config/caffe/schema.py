"""Caffe's protobuf messages, built on first use: `message_class("Datum").FromString(raw)`."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from hpcdl.base.errors import InputError
from hpcdl.config.caffe.fields import BINARY, TEXT

MAX_BINARY_BYTES = (1 << 31) - 1  # protobuf's own limit

_FIELD = re.compile(r"(\w+):([\w|]+)(\[\])?(?:=([^@]+))?(?:@(\d+))?")
_SCALARS = {
    "bool": "TYPE_BOOL",
    "bytes": "TYPE_BYTES",
    "float": "TYPE_FLOAT",
    "int": "TYPE_INT32",
    "long": "TYPE_INT64",
    "real": "TYPE_DOUBLE",
    "str": "TYPE_STRING",
    "uint": "TYPE_UINT32",
}


@cache
def message_class(name: str) -> Any:
    """The class of a message named in `caffe_fields`."""
    from google.protobuf import message_factory

    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"caffe.{name}"))


def enum_name(message: Any, field: str) -> str:
    """`enum_name(pooling_param, "pool")` is "MAX", where the field itself holds a number."""
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return str(values[getattr(message, field)].name)


def read_binary(path: Path, name: str, what: str) -> Any:
    """A file that holds one message of class `name`. `what` names the file in errors."""
    from google.protobuf.message import DecodeError

    try:
        if path.stat().st_size > MAX_BINARY_BYTES:
            raise InputError(f"{path} is over 2 GiB, the limit for a {what}. Is it the right file?")
        return message_class(name).FromString(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{what} {path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"cannot read {what} {path}: {error.strerror}.") from None
    except DecodeError:
        raise InputError(
            f"{path} is cut short, or is not a {what}. Copy or download it again."
        ) from None


@cache
def _pool() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool

    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", package="caffe")
    for name, fields in (BINARY | TEXT).items():
        message = file.message_type.add(name=name)
        for position, declaration in enumerate(fields.split(), 1):
            _add_field(message, declaration, position)
    pool = descriptor_pool.DescriptorPool()  # our own, so that pycaffe can be imported beside it
    pool.Add(file)
    return pool


def _add_field(message: Any, declaration: str, position: int) -> None:
    parts = _FIELD.fullmatch(declaration)
    assert parts, declaration
    name, kind, repeated, default, number = parts.groups()
    field = message.field.add(name=name, number=int(number or position))
    field.label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
    if kind in _SCALARS:
        field.type = _SCALARS[kind]
        if repeated and number and kind != "str":
            field.options.packed = True
    elif "|" in kind:
        enum = message.enum_type.add(name=f"{name}_values")
        for index, value in enumerate(kind.split("|")):
            enum.value.add(name=value, number=index)
        field.type, field.type_name = "TYPE_ENUM", f".caffe.{message.name}.{enum.name}"
    else:
        field.type, field.type_name = "TYPE_MESSAGE", f".caffe.{kind}"
    if default:
        field.default_value = default
