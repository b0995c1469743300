"""Encoding JSON in slices, in a thread."""

import asyncio
import json
from threading import Event

from hypothesis import given
from hypothesis import strategies as st

from router.api.json_encoding import encode, encode_in_slices, encode_in_thread


@given(
    st.recursive(
        st.text() | st.just([1] * 600),
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["index", "é"]), inner)
        ),
    )
)
def test_encoding_in_slices_changes_no_byte(data):
    assert encode_in_slices(data) == encode(data)


def test_encoding_stops_when_its_task_is_cancelled():
    began, was_cancelled, left = Event(), Event(), iter(range(10**6))

    def entries():
        began.set()
        was_cancelled.wait()
        yield from left

    async def cancel():
        task = asyncio.create_task(encode_in_thread(lambda data, encoder: encoder(data), entries()))
        await asyncio.to_thread(began.wait)
        task.cancel()
        await asyncio.wait([task])
        was_cancelled.set()

    asyncio.run(cancel())  # it waits for the thread
    assert next(left) < 1000


def test_a_long_text_and_an_iterator_are_encoded_like_any_other():
    text = 'é🏃"\n' * 100_000
    written = encode_in_slices({"text": text, "items": iter(range(600))})
    assert json.loads(written) == {"text": text, "items": list(range(600))}
