"""Envelopes, and the agreement of the dataclasses with the protobuf messages."""

import subprocess
import sys
from dataclasses import fields, is_dataclass
from enum import Enum
from types import NoneType
from typing import get_args, get_origin, get_type_hints

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.core.messages import Abort, Message, Submit
from baton.core.packed_ids import PackedIds, pack
from baton.core.request import Request, SamplingParams
from baton.wire import codec, node_pb2

SCALARS = {
    bool: st.booleans(),
    int: st.integers(0, 2**32 - 1),
    float: st.floats(allow_nan=False, width=32),
    str: st.text(max_size=5),
    bytes: st.binary(max_size=5),
    NoneType: st.none(),
    PackedIds: st.lists(st.integers(0, 2**32 - 1), max_size=3).map(pack),
}


def values_of(kind):
    if is_dataclass(kind):
        declared = node_pb2.DESCRIPTOR.pool.FindMessageTypeByName(f"baton.wire.{kind.__name__}")
        assert [field.name for field in fields(kind)] == [field.name for field in declared.fields]
        return st.builds(kind, **{name: values_of(t) for name, t in get_type_hints(kind).items()})
    if get_origin(kind) is tuple:
        return st.lists(values_of(get_args(kind)[0]), max_size=3).map(tuple)
    if get_args(kind):
        return st.one_of(map(values_of, get_args(kind)))
    return st.sampled_from(kind) if issubclass(kind, Enum) else SCALARS[kind]


@pytest.mark.parametrize("kind", get_args(Message))
@settings(max_examples=10)
@given(data=st.data())
def test_every_message_comes_back_as_it_went(kind, data):
    messages = [data.draw(values_of(kind)), Abort(1)]
    assert codec.decode(codec.encode(messages)) == messages


def test_a_kind_from_a_later_version_is_skipped():
    later = bytes([0x0A, 3, 0xFA, 0x07, 0])  # a Message whose field 127 is an empty message
    assert codec.decode(later + codec.encode([Abort(1)])) == [Abort(1)]


def test_messages_that_are_too_large_together_go_in_several_envelopes(monkeypatch):
    monkeypatch.setattr(codec, "MAX_ENVELOPE_BYTES", 30)
    messages = [Abort(number) for number in range(1, 20)]
    envelopes = codec.envelopes(messages)
    assert max(map(len, envelopes)) <= 30
    assert [message for each in envelopes for message in codec.decode(each)] == messages


def test_a_prompts_ids_are_little_endian_and_one_that_is_truncated_is_refused():
    request = Request(pack([1, 258]), 2, SamplingParams(1))
    envelope = node_pb2.Envelope.FromString(codec.encode([Submit(1, request, None)]))
    sent = envelope.messages[0].submit.request
    assert sent.token_ids == bytes([1, 0, 0, 0, 2, 1, 0, 0])
    sent.token_ids = sent.token_ids[:-1]
    with pytest.raises(codec.MalformedError):
        codec.decode(envelope.SerializeToString())


def test_garbage_is_refused():
    with pytest.raises(codec.MalformedError):
        codec.decode(b"\xff" * 20)


def test_the_stubs_are_those_of_the_proto_file(pytestconfig, tmp_path):
    root = pytestconfig.rootpath
    command = [sys.executable, "-m", "grpc_tools.protoc", "-Iproto", f"--python_out={tmp_path}"]
    sources = [path.relative_to(root) for path in root.glob("proto/baton/wire/*.proto")]
    subprocess.run([*command, *sources], cwd=root, check=True)
    for stub in (f"baton/wire/{source.stem}_pb2.py" for source in sources):
        assert (tmp_path / stub).read_text() == (root / stub).read_text(), "run `make proto`"
