"""Converts core dataclasses to and from the protobuf messages of the same name and fields."""

from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from types import NoneType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from google.protobuf.message import DecodeError

from baton.core import packed_ids
from baton.core.messages import Message
from baton.wire import node_pb2

MAX_ENVELOPE_BYTES = 64 << 20
_DECLARED = node_pb2.DESCRIPTOR.pool


class MalformedError(ValueError):
    """The bytes are not an envelope."""


class _Converter(NamedTuple):
    to_wire: Callable[[Any], Any]
    from_wire: Callable[[Any], Any]


def encode(messages: Iterable[Message]) -> bytes:
    kinds = [{_FIELD[type(m)]: _TO_WIRE[type(m)](m)} for m in messages]
    return node_pb2.Envelope(messages=kinds).SerializeToString()


def envelopes(messages: list[Message]) -> list[bytes]:
    """In one if they fit: an oversized one would end its stream."""
    data, half = encode(messages), len(messages) // 2
    if len(data) <= MAX_ENVELOPE_BYTES or not half:
        return [data]
    return envelopes(messages[:half]) + envelopes(messages[half:])


def kinds(*wanted: type[Message]) -> frozenset[str]:
    """For `decode`, which then spends nothing on the others."""
    return frozenset(_FIELD[kind] for kind in wanted)


def decode(data: bytes, only: frozenset[str] | None = None) -> list[Message]:
    try:
        return [
            _FROM_WIRE[kind](getattr(message, kind))
            for message in node_pb2.Envelope.FromString(data).messages
            if (kind := message.WhichOneof("kind")) and (only is None or kind in only)
        ]
    except (DecodeError, ValueError, KeyError) as error:  # a cut token id; an unknown enum value
        raise MalformedError(f"malformed envelope: {error!r}") from error


def _same(value: Any) -> Any:
    return value


@cache
def _converter(kind: Any) -> _Converter:
    if kind is packed_ids.PackedIds:
        return _Converter(packed_ids.PackedIds.tobytes, packed_ids.from_bytes)
    if is_dataclass(kind):
        return _dataclass_converter(kind)
    if get_origin(kind) is tuple:
        to_wire, from_wire = _converter(get_args(kind)[0])
        if to_wire is _same:
            return _Converter(_same, lambda v: tuple(v[:]))  # a slice is quicker than iterating
        return _Converter(lambda v: list(map(to_wire, v)), lambda v: tuple(map(from_wire, v)))
    if issubclass(kind, Enum):
        values = _DECLARED.FindEnumTypeByName(f"baton.wire.{kind.__name__}").values
        prefix = values[0].name.removesuffix("UNSPECIFIED")
        members = {v.number: kind[v.name.removeprefix(prefix)] for v in values[1:]}
        numbers = {member: number for number, member in members.items()}
        return _Converter(numbers.__getitem__, members.__getitem__)
    return _Converter(_same, _same)


def _dataclass_converter(kind: Any) -> _Converter:
    hints = get_type_hints(kind)
    parts = []
    for field in fields(kind):
        hint = hints[field.name]
        optional = NoneType in get_args(hint)
        converter = _converter(get_args(hint)[0] if optional else hint)
        parts.append((field.name, optional, *converter))

    def to_wire(value: Any) -> Any:
        return {
            name: convert(part)
            for name, _, convert, _ in parts
            if (part := getattr(value, name)) is not None
        }

    def from_wire(message: Any) -> Any:
        values = [
            None if optional and not message.HasField(name) else convert(getattr(message, name))
            for name, optional, _, convert in parts
        ]
        return kind(*values)

    return _Converter(to_wire, from_wire)


_BY_NAME = {
    f.message_type.name: f.name for f in node_pb2.Message.DESCRIPTOR.fields if f.message_type
}
_FIELD = {kind: _BY_NAME[kind.__name__] for kind in get_args(Message)}
_TO_WIRE = {kind: _converter(kind).to_wire for kind in _FIELD}
_FROM_WIRE = {name: _converter(kind).from_wire for kind, name in _FIELD.items()}
