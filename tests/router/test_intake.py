"""A long prompt is prepared while the event loop goes on streaming."""

import asyncio
import json
import sys
import threading

import pytest
from starlette.requests import Request

from baton.checkpoint.config import ModelConfig
from baton.core.settings import RouterSettings
from router.api.bodies.generating import ChatBody, CompletionBody
from router.api.intake import Intake
from router.api.served_model import ServedModel
from tests.support.checkpoints import VOCAB, write_shape

TOKENS = 100_000
TEXT = {"prompt": "a" * TOKENS}
IDS = {"prompt": [1] * TOKENS}
GRAMMAR = {"prompt": "a", "guided_regex": "b+"}
CHAT = {"messages": [{"role": "user", "content": "a" * TOKENS}]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_shape(tmp_path_factory.mktemp("shape"), vocab_size=VOCAB)
    return ServedModel("model", ModelConfig.read(folder, "{}"), RouterSettings())


@pytest.mark.parametrize("body", [TEXT, IDS, CHAT, GRAMMAR], ids=["text", "ids", "chat", "grammar"])
def test_the_loop_runs_while_a_long_prompt_is_prepared(model, body):
    kind, submit = (ChatBody, model.chat) if body is CHAT else (CompletionBody, model.completion)

    async def receive():
        return {"type": "http.request", "body": json.dumps(body).encode()}

    async def take():
        loop = asyncio.get_running_loop()

        def prepare(parsed, max_len):
            loop_ran = threading.Event()
            loop.call_soon_threadsafe(loop_ran.set)
            assert loop_ran.wait(30)
            return submit(parsed, max_len)

        return await Intake(model.attacher).take(
            Request({"type": "http"}, receive), kind, prepare, 2 * TOKENS
        )

    [request] = asyncio.run(take())[1].requests
    assert request.prompt_len >= TOKENS or request.params.grammar


def test_tokenizing_lets_go_of_the_gil(model):
    order, began = [], threading.Event()

    def tokenize():
        began.set()
        model.tokenizer.encode("a" * 10 * TOKENS, add_special_tokens=False)
        order.append("tokenized")

    interval_s, thread = sys.getswitchinterval(), threading.Thread(target=tokenize)
    sys.setswitchinterval(1000)  # no thread is made to give it up
    try:
        thread.start()
        began.wait()
        order.append("streamed")
        thread.join()
    finally:
        sys.setswitchinterval(interval_s)
    assert order == ["streamed", "tokenized"]
