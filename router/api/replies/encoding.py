"""JSON as it goes out: in ASCII only, since some clients split lines at U+2028 and its like."""

import json

from baton.core.errors import RequestError

Json = dict[str, object]

_ENCODER = json.JSONEncoder(separators=(",", ":"))
_SLICE = 256  # items of a list that are encoded at once


def encode(data: object) -> bytes:
    return _ENCODER.encode(data).encode()


def encode_in_slices(data: object) -> bytes:
    """The same bytes, for a thread: the encoder holds the GIL for the whole of each call."""
    if isinstance(data, dict):
        members = (b"%b:%b" % (encode(k), encode_in_slices(v)) for k, v in data.items())
        return b"{%b}" % b",".join(members)
    if not isinstance(data, list | tuple):
        return encode(data)
    if data and isinstance(data[0], dict) and "index" in data[0]:  # choices, each of any size
        return b"[%b]" % b",".join(map(encode_in_slices, data))
    slices = (encode(data[at : at + _SLICE])[1:-1] for at in range(0, len(data), _SLICE))
    return b"[%b]" % b",".join(slices)


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def encode_error(error: RequestError) -> bytes:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    code = error.status.name.lower()
    fields = {"message": str(error), "type": kind, "param": error.param, "code": code}
    return encode({"error": fields})
