"""A recorded stream, however the network split it into reads."""

import pytest

from baton_cli.api_client import ApiError, RecordedStream

EVENT = b'data: {"choices": [{"token_ids": [7]}]}\n\n'


def test_a_chunk_has_the_time_of_the_read_that_completed_it():
    stream = RecordedStream(
        [(1, EVENT + EVENT[:20]), (2, EVENT[20:] + EVENT), (3, b"data: [DONE]\n\n")]
    )
    assert [(at_s, chunk.choices[0].token_ids) for at_s, chunk in stream.chunks()] == [
        (1, [7]),
        (2, [7]),
        (2, [7]),
    ]
    assert stream.raw_events() == [EVENT.decode()] * 3


@pytest.mark.parametrize("read", [RecordedStream.chunks, RecordedStream.raw_events])
def test_an_error_in_a_stream_is_raised(read):
    stream = RecordedStream([(1, EVENT + b'data: {"error": {"message": "the node died"}}\n\n')])
    with pytest.raises(ApiError, match="the node died"):
        list(read(stream))
