"""`truncation: "auto"`: drops the oldest turns of a conversation until it fits the context."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace

from baton.core.errors import ContextLengthError
from router.inputs.conversation import Message
from router.inputs.media.links import remote_links
from router.inputs.prepared import PreparedRequest
from router.inputs.processor import InputProcessor
from router.inputs.request import GenerationRequest

ANSWER_SHARE = 1 / 8  # of the context, left for an answer that has no `max_output_tokens`
# Each try tokenizes the prompt again. So the cuts to try are this share of the messages apart.
_STEP_SHARE = 0.1


def prepare_truncated(
    request: GenerationRequest,
    processor: InputProcessor,
    max_model_len: int,
    downloads: Sequence[bytes],
) -> PreparedRequest:
    """Prepares the longest ending that fits. If none does, it raises for the shortest."""
    chat = request.conversation
    assert chat
    files = dict(zip(remote_links(chat.media_links), downloads, strict=True))
    roles = [message.role for message in chat.messages]
    last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    room = 0 if request.sampling.max_tokens else max_model_len * ANSWER_SHARE
    fitting: list[PreparedRequest] = []

    def prepare(cut: int) -> PreparedRequest:
        kept = [
            message
            for index, message in enumerate(chat.messages)
            if index >= cut or index == last_user or message.role == "system"
        ]
        shorter = replace(request, conversation=replace(chat, messages=kept))
        own_files = [files[link] for link in remote_links(shorter.media_links)]
        return processor.prepare(shorter, max_model_len, own_files)

    def fits(cut: int) -> bool:
        try:
            prepared = prepare(cut)
        except ContextLengthError:
            return False
        if prepared.requests[0].prompt_len + room > max_model_len:
            return False
        fitting[:] = [prepared]  # the search only ever moves on to a longer one
        return True

    cuts = [0, *_cuts(chat.messages, last_user)]
    if not fits(0):
        bisect_left(cuts, True, lo=1, key=fits)
    return fitting[0] if fitting else prepare(cuts[-1])


def _cuts(messages: Sequence[Message], last_user: int) -> Iterator[int]:
    """Yields places where the kept messages may begin. None parts a call from its result."""
    places = [
        index
        for index, message in enumerate(messages)
        if message.role == ("user" if index <= last_user else "assistant")
    ]
    number = 1
    while number < len(places):
        yield places[number]
        number += max(int((len(places) - number) * _STEP_SHARE), 1)
