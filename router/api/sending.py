"""Sends a request's output over HTTP: as one JSON document, or as server-sent events."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from starlette.responses import Response
from starlette.types import Send

from baton.core.errors import RequestError
from router.api.errors import to_request_error
from router.api.json_encoding import JsonEncoder, encode, encode_in_thread
from router.outputs.choice import OutputDelta
from router.requests.stream import RequestStream

_EVENT_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]


class ResponseEncoder(ABC):
    """Formats the output of one request for a protocol. It gets each delta once, in order."""

    may_be_large = False  # whether `is_large` can ever be true for this request

    def is_large(self, deltas: Collection[OutputDelta]) -> bool:
        """Whether to encode these in a thread, because they would hold up the other streams."""
        return False

    @abstractmethod
    def document(self, deltas: Collection[OutputDelta], encode_json: JsonEncoder = encode) -> bytes:
        """Returns the response that is not streamed, from one delta for each choice."""

    @abstractmethod
    def events(self, deltas: Collection[OutputDelta], encode_json: JsonEncoder = encode) -> bytes:
        """Returns the server-sent events for these deltas."""

    @abstractmethod
    def final_events(self) -> bytes:
        """Returns the events that follow the last delta."""

    @abstractmethod
    def error_event(self, error: RequestError) -> bytes:
        """Returns the event that ends a stream which has failed."""


def json_response(data: bytes) -> Response:
    return Response(data, media_type="application/json")


async def send_document(encoder: ResponseEncoder, stream: RequestStream, send: Send) -> None:
    """Waits for the whole output, and sends it as one JSON document."""
    deltas = await stream.take_all()
    if encoder.is_large(deltas):
        data = await encode_in_thread(encoder.document, deltas)
    else:
        data = encoder.document(deltas)
    headers = json_response(data).raw_headers
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": data})


async def send_events(encoder: ResponseEncoder, stream: RequestStream, send: Send) -> None:
    """Sends the output as it arrives. An error before the first token is raised, not sent."""
    await stream.ready
    deltas = stream.take()
    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM_HEADERS})
    try:
        while True:
            if encoder.may_be_large and encoder.is_large(deltas):
                data = await encode_in_thread(encoder.events, deltas)
            else:
                data = encoder.events(deltas)
            if stream.is_over:
                break
            await send({"type": "http.response.body", "body": data, "more_body": True})
            await stream.ready
            deltas = stream.take()
        if encoder.may_be_large:  # joining it to the final events would copy it
            await send({"type": "http.response.body", "body": data, "more_body": True})
            data = b""
        last = data + encoder.final_events()
    except Exception as error:
        last = encoder.error_event(to_request_error(error))
    await send({"type": "http.response.body", "body": last})
