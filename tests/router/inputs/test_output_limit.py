"""An answer holds only so much that its reader has not taken."""

import asyncio
import json
from dataclasses import replace
from threading import Event

import pytest

from baton.checkpoint.config import ModelConfig
from baton.core.desired_state import DesiredState
from baton.core.errors import RequestError
from baton.core.request import Logprobs, Token
from baton.core.settings import RouterSettings
from router.api.json_encoding import encode_in_slices, in_thread
from router.api.openai.schemas.generation import CompletionBody
from router.inputs.processor import InputProcessor
from router.requests.stream import BufferLimit, RequestStream

LONG = {"prompt": "a", "n": 128, "max_tokens": 4000, "logprobs": 20}


class Owner:
    def __init__(self):
        self.withdrawn = []
        self.withdraw = self.withdrawn.append
        self.started = self.ended = lambda _: None


@pytest.fixture(scope="module")
def model(tiny_model):
    return InputProcessor("tiny", ModelConfig.read(tiny_model), RouterSettings())


def test_an_answer_is_refused_at_once_only_if_it_is_sure_to_be_too_large(model):
    assert model.completion(CompletionBody(**LONG), 4096).allowance.tokens < 128 * 4000
    assert model.completion(CompletionBody(**LONG, ignore_eos=True, stream=True), 4096)
    with pytest.raises(RequestError, match="the limit is 256 MiB") as refusal:
        model.completion(CompletionBody(**LONG, ignore_eos=True), 4096)
    assert refusal.value.param == "max_tokens"


def test_only_tokens_that_wait_for_the_reader_count(model):
    async def check():
        submission, owner = model.completion(CompletionBody(**LONG), 4096), Owner()
        answer = RequestStream(
            replace(submission, allowance=BufferLimit(3, "max_tokens")), owner, DesiredState()
        )
        sequence = answer.leaders[0]

        def feed(count):
            for _ in range(count):
                sequence.tokens.append(Token(1, Logprobs(-1.0, (), ())))
                sequence.on_update()

        for _ in range(2):
            feed(3)
            [piece] = answer.take()
            assert [token.logprobs.chosen for token in piece.tokens] == [-1] * 3
        assert sequence.tokens == [Token(1)] * 6
        feed(4)
        assert len(owner.withdrawn) == 128
        with pytest.raises(RequestError, match="stream it"):
            answer.take()

    asyncio.run(check())


def test_encoding_stops_when_its_task_is_cancelled():
    began, was_cancelled, left = Event(), Event(), iter(range(10**6))

    def entries():
        began.set()
        was_cancelled.wait()
        yield from left

    async def cancel():
        task = asyncio.create_task(in_thread(lambda data, encoder: encoder(data), entries()))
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
