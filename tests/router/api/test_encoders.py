"""From tokens to bytes with no cluster: however a reader's turns fall, it gets the same answer."""

import asyncio
import json
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.checkpoint.config import ModelConfig
from baton.core.desired_state import DesiredState
from baton.core.request import FinishReason, Token
from baton.core.settings import ReasoningParser, RouterSettings, ToolCallParser
from router.api import sending
from router.api.json_encoding import encode, encode_in_slices
from router.api.openai.encoders.chat import ChatEncoder
from router.api.openai.encoders.completion import CompletionEncoder
from router.api.openai.schemas.generation import ChatBody, CompletionBody
from router.inputs.processor import InputProcessor
from router.requests.stream import RequestStream
from tests.support.equipped import TAGS

CALL = '<tool_call>{"name": "f", "arguments": {"é": "🏃"}}</tool_call>'
FRAGMENTS = [*TAGS, CALL, CALL[:30], "</", "think>", "ST", "OP", '""', "%b", *"é🏃\n a\u2028"]
texts = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=10)
turns = st.sets(st.integers(0, 150))
CHAT = {"messages": [{"role": "user"}], "tools": [{"function": {"name": "f"}}], "stop": "STOP"}


class Bystander:
    def started(self, _):
        pass

    withdraw = ended = started


@pytest.fixture(scope="module")
def model(equipped_model):
    parsers = {"reasoning_parser": ReasoningParser.QWEN3, "tool_call_parser": ToolCallParser.HERMES}
    return InputProcessor('""', ModelConfig.read(equipped_model), RouterSettings(**parsers))


def feed(sequence, token_id, is_last=False):
    sequence.tokens.append(Token(token_id))
    sequence.finish_reason = FinishReason.LENGTH if is_last else None
    sequence.on_update()


async def choices(model, fields, token_ids, turns=None):
    """Of the whole reply, or with `turns`, of the chunks that a reader takes after those tokens."""
    is_chat = "messages" in fields
    body = (ChatBody if is_chat else CompletionBody)(**fields, stream=turns is not None)
    answer = RequestStream(
        (model.chat if is_chat else model.completion)(body, 4096), Bystander(), DesiredState()
    )
    reply, data = (ChatEncoder if is_chat else CompletionEncoder)(body, model, answer), b""
    for at, token_id in enumerate(token_ids):
        feed(answer.leaders[0], token_id, at == len(token_ids) - 1)
        if at in (turns or ()):
            data += reply.chunks(answer.take())
    if turns is None:
        return json.loads(reply.whole(await answer.whole()))["choices"]
    events = (data + reply.chunks(answer.take())).decode("ascii").split("\n\n")[:-1]
    return [json.loads(each.removeprefix("data: "))["choices"][0] for each in events]


def joined(choices):
    said = defaultdict(str)
    for choice in choices:
        message = choice.get("delta") or choice["message"]
        said["finish_reason"] += choice["finish_reason"] or ""
        for field in ("role", "content", "reasoning", "reasoning_content"):
            said[field] += message.get(field) or ""
        for place, call in enumerate(message.get("tool_calls", ())):
            for field, text in call["function"].items():
                said[call.get("index", place), field] += text
    return said


@given(texts=texts, turns=turns | st.just(range(999)))
def test_a_streamed_chat_joins_to_the_whole_one(model, spell, texts, turns):
    token_ids = [token_id for text in texts for token_id in spell(text)]
    whole = asyncio.run(choices(model, CHAT, token_ids))
    assert joined(asyncio.run(choices(model, CHAT, token_ids, turns))) == joined(whole)


def test_a_chats_choices_open_in_order_whichever_has_a_token_first(model, spell):
    async def chunks():
        body = ChatBody(messages=[{"role": "user"}], n=3, stream=True)
        answer = RequestStream(model.chat(body, 4096), Bystander(), DesiredState())
        for index in (1, 2, 0):
            feed(answer.choices[index].sequence, *spell("a"))
        return ChatEncoder(body, model, answer).chunks(answer.take()).split(b"data: ")[1:]

    sent = [json.loads(chunk)["choices"][0] for chunk in asyncio.run(chunks())]
    role, text = {"role": "assistant", "content": ""}, {"content": "a"}
    expected = [(0, role), (1, role), (1, text), (2, role), (2, text), (0, text)]
    assert [(choice["index"], choice["delta"]) for choice in sent] == expected


@given(texts=texts, turns=turns | st.just(range(999)), keeps=st.booleans())
def test_a_streamed_completion_is_the_text_up_to_its_stop(model, spell, texts, turns, keeps):
    fields = {"prompt": "a", "stop": "STOP", "skip_special_tokens": False}
    fields["include_stop_str_in_output"] = keeps
    before, stop, _ = "".join(texts).partition("STOP")
    chunks = asyncio.run(choices(model, fields, spell("".join(texts)), turns))
    assert "".join(chunk["text"] for chunk in chunks) == before + stop * keeps
    assert chunks[-1]["finish_reason"] == ("stop" if stop else "length")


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


@given(st.lists(st.sampled_from(["token", "block", "unblock", "wait"]), max_size=30))
def test_a_stream_is_whole_and_in_order_however_its_client_falls_behind(model, spell, moves):
    body, text = CompletionBody(prompt="a", stream=True), "abcdefghijklmnopqrstuvwxyzABCDEFG"

    async def run():
        answer = RequestStream(model.completion(body, 4096), Bystander(), DesiredState())
        [sequence], token_ids, has_room, sent = (
            answer.leaders,
            iter(spell(text)),
            asyncio.Event(),
            [],
        )

        async def send(message):
            await has_room.wait()
            sent.append(message.get("body", b""))

        has_room.set()
        reply = CompletionEncoder(body, model, answer)
        writing = asyncio.create_task(sending.send_stream(reply, answer, send))
        acts = {"token": lambda: feed(sequence, next(token_ids)), "block": has_room.clear}
        for move in ["token", "wait", *moves]:
            if move == "wait":
                await asyncio.sleep(0)
            else:
                acts.get(move, has_room.set)()
        feed(sequence, next(token_ids), is_last=True)
        has_room.set()
        await writing
        return b"".join(sent)

    *events, last = asyncio.run(run()).split(b"data: ")[1:]
    heard = "".join(json.loads(each)["choices"][0]["text"] for each in events)
    assert (heard, last) == (text[: moves.count("token") + 2], b"[DONE]\n\n")
