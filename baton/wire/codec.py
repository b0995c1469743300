"""Encodes and decodes envelopes: batches of messages, as protobuf.

A dataclass of `baton.core` is matched with its protobuf message by its name and its fields' names.
"""

from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from baton.core import packed_ids
from baton.core.messages import Message
from baton.wire import node_pb2

MAX_ENVELOPE_BYTES = 64 << 20
_DESCRIPTORS = node_pb2.DESCRIPTOR.pool
_Envelope: Any = GetMessageClass(_DESCRIPTORS.FindMessageTypeByName("baton.wire.Envelope"))


class MalformedError(ValueError):
    """The bytes are not an envelope."""


class _Converter(NamedTuple):
    """The functions that convert one Python type to and from its protobuf form."""

    to_wire: Callable[[Any], Any]
    from_wire: Callable[[Any], Any]


def encode(messages: Iterable[Message]) -> bytes:
    """Encodes the messages as one envelope."""
    entries = [{_FIELD[type(m)]: _TO_WIRE[type(m)](m)} for m in messages]
    envelope: bytes = _Envelope(messages=entries).SerializeToString()
    return envelope


def envelopes(messages: list[Message]) -> list[bytes]:
    """Encodes the messages, split over several envelopes if one would be too large to receive."""
    data, half = encode(messages), len(messages) // 2
    if len(data) <= MAX_ENVELOPE_BYTES or not half:
        return [data]
    return envelopes(messages[:half]) + envelopes(messages[half:])


def kinds(*wanted: type[Message]) -> frozenset[str]:
    """Returns a filter for `decode` that selects these types of message."""
    return frozenset(_FIELD[kind] for kind in wanted)


def decode(data: bytes, only: frozenset[str] | None = None) -> list[Message]:
    """Decodes an envelope. It skips unknown kinds of message, and those that are not in `only`."""
    try:
        return [
            _FROM_WIRE[kind](getattr(message, kind))
            for message in _Envelope.FromString(data).messages
            if (kind := message.WhichOneof("kind")) and (only is None or kind in only)
        ]
    except (DecodeError, ValueError, KeyError) as error:  # a truncated id; an unknown enum value
        raise MalformedError(f"malformed envelope: {error!r}") from error


def _identity(value: Any) -> Any:
    return value


@cache
def _converter(kind: Any) -> _Converter:
    if kind is packed_ids.PackedIds:
        return _Converter(packed_ids.PackedIds.tobytes, packed_ids.from_bytes)
    if is_dataclass(kind):
        return _dataclass_converter(kind)
    if get_origin(kind) is tuple:
        to_wire, from_wire = _converter(get_args(kind)[0])
        if to_wire is _identity:
            return _Converter(_identity, lambda v: tuple(v[:]))  # a slice is quicker than iterating
        return _Converter(lambda v: list(map(to_wire, v)), lambda v: tuple(map(from_wire, v)))
    if issubclass(kind, Enum):
        values = _DESCRIPTORS.FindEnumTypeByName(f"baton.wire.{kind.__name__}").values
        prefix = values[0].name.removesuffix("UNSPECIFIED")
        members = {v.number: kind[v.name.removeprefix(prefix)] for v in values[1:]}
        numbers = {member: number for number, member in members.items()}
        return _Converter(numbers.__getitem__, members.__getitem__)
    return _Converter(_identity, _identity)


def _dataclass_converter(kind: Any) -> _Converter:
    """Most fields are scalars, which are read in one call and need no conversion."""
    hints = get_type_hints(kind)
    names = [field.name for field in fields(kind)]
    read_fields = attrgetter(*names) if names[1:] else lambda x: [getattr(x, n) for n in names]
    to_convert = []
    for index, name in enumerate(names):
        optional = NoneType in get_args(hints[name])
        converter = _converter(get_args(hints[name])[0] if optional else hints[name])
        if optional or converter.from_wire is not _identity:
            to_convert.append((index, name, optional, *converter))

    def to_wire(value: Any) -> Any:
        parts = dict(zip(names, read_fields(value), strict=True))
        for _, name, _, convert, _ in to_convert:
            if (part := parts[name]) is not None:  # protobuf leaves a field unset for None
                parts[name] = convert(part)
        return parts

    def from_wire(message: Any) -> Any:
        parts = list(read_fields(message))
        for index, name, optional, _, convert in to_convert:
            is_unset = optional and not message.HasField(name)
            parts[index] = None if is_unset else convert(parts[index])
        return kind(*parts)

    return _Converter(to_wire, from_wire)


# For each type of message, its field in the `oneof` of the protobuf `Message`.
_FIELD_BY_NAME = {
    field.message_type.name: field.name
    for field in _DESCRIPTORS.FindMessageTypeByName("baton.wire.Message").fields
    if field.message_type
}
_FIELD = {kind: _FIELD_BY_NAME[kind.__name__] for kind in get_args(Message)}
_TO_WIRE = {kind: _converter(kind).to_wire for kind in _FIELD}
_FROM_WIRE = {name: _converter(kind).from_wire for kind, name in _FIELD.items()}
