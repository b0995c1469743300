import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.core.request import FinishReason, Token
from router.answer import Piece
from router.api.bodies import CompletionBody
from router.api.replies import ChatReply, CompletionReply


@pytest.mark.parametrize("kind", [ChatReply, CompletionReply])
@given(texts=st.lists(st.text(), min_size=1), model=st.sampled_from(["", '""', "%b é"]))
def test_chunks_from_the_template_equal_those_made_in_full(kind, texts, model):
    def chunks(body):
        reply = kind(body, model, 1, tokenizer=None)
        pieces = [Piece(text, [Token(1)], None) for text in texts]
        pieces[-1].finish_reason = FinishReason.LENGTH
        events = [*map(reply.chunk, pieces), reply.usage_chunk()]
        assert all(event.isascii() and event.endswith(b"}\n\n") for event in events)
        return [json.loads(e.removeprefix(b"data: ")) | {"id": 0, "created": 0} for e in events]

    in_full = chunks(CompletionBody(prompt="a", return_token_ids=True))
    for chunk in in_full[:-1]:
        del chunk["choices"][0]["token_ids"]
    assert chunks(CompletionBody(prompt="a")) == in_full
