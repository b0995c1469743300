"""A request is refused if its response cannot fit in the router's memory."""

import pytest

from baton.core.errors import RequestError
from router.api.openai.schemas.generation import CompletionBody
from tests.support.streams import Frontend

LONG = {"prompt": "a", "n": 128, "max_tokens": 4000, "logprobs": 20}


def test_a_request_is_refused_at_once_only_if_its_response_is_sure_to_be_too_large(tiny_model):
    prepare = Frontend(tiny_model).prepare
    assert prepare(CompletionBody(**LONG)).buffer_limit.tokens < 128 * 4000
    assert prepare(CompletionBody(**LONG, ignore_eos=True, stream=True))
    with pytest.raises(RequestError, match="the limit is 256 MiB") as refusal:
        prepare(CompletionBody(**LONG, ignore_eos=True))
    assert refusal.value.param == "max_tokens"
