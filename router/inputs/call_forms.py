"""Gives past tool calls the ids and the type of arguments that a chat template was written for.

A client sends back the ids of whichever server it talked to, and arguments as text or as an object.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from enum import Enum, auto
from hashlib import sha256
from itertools import count, groupby, product
from typing import Any, NamedTuple

from baton.core.errors import RequestError
from router.inputs.chat_rewrites import TemplateInput, TemplateMessage
from router.inputs.conversation import Message, ParsedArguments, Tool, ToolCall

_SHORT_ID_LENGTH = 9
_SHORT_ID = re.compile(f"[A-Za-z0-9]{{{_SHORT_ID_LENGTH}}}")
_SAMPLE_CALL = ToolCall("call_of_the_sample", "sample_function", {"key": "value"})
_SAMPLE_TOOL = Tool("other", {"type": "object", "properties": {}}, description="A tool.")


class IdForm(Enum):
    """What a template wants the id of a call to be."""

    GIVEN = auto()
    SHORT = auto()  # nine letters or digits, as Mistral's templates demand
    NAMED = auto()  # `functions.NAME:NUMBER`; Kimi's templates write this in place of the name
    NAMED_BY_TURN = auto()  # the same, where the template numbers each message's calls by itself


class CallForm(NamedTuple):
    """How a template takes past calls."""

    ids: IdForm = IdForm.GIVEN
    arguments_as_text: bool = False

    def apply(self, chat: TemplateInput) -> TemplateInput:
        """Returns a copy of the chat in this form. A message's form never depends on later ones."""
        if self == CallForm():
            return chat
        return chat._replace(messages=list(self._converted(chat.messages)))

    def _converted(self, messages: list[TemplateMessage]) -> Iterator[TemplateMessage]:
        """Calls that share an id are paired with their results in order."""
        new_ids: dict[str, deque[str]] = {}
        numbers = count()
        for role, run in groupby(messages, lambda message: message["role"]):
            of_this_run = defaultdict[str, deque[str]](deque)
            for message in run:
                if given := message.get("tool_calls"):
                    numbers = count() if self.ids is IdForm.NAMED_BY_TURN else numbers
                    calls = [self._call(call, next(numbers)) for call in given]
                    for old, new in zip(given, calls, strict=True):
                        of_this_run[old["id"]].append(new["id"])
                    yield message | {"tool_calls": calls}
                elif role == "tool" and self.ids is not IdForm.GIVEN:
                    old_id = message.get("tool_call_id", "")
                    waiting = new_ids.get(old_id) or deque([_short_id(old_id)])
                    new_id = waiting.popleft() if len(waiting) > 1 else waiting[0]
                    yield message | {"tool_call_id": new_id}
                else:
                    yield message
            new_ids |= of_this_run

    def _call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        call_id, function = call["id"], call["function"]
        if self.ids is IdForm.SHORT:
            call_id = _short_id(call_id)
        elif self.ids is not IdForm.GIVEN:
            call_id = _named_id(function["name"], number)
        if self.arguments_as_text:
            function = function | {"arguments": _as_text(function["arguments"])}
        return call | {"id": call_id, "function": function}


def find_call_form(
    run_template: Callable[[TemplateInput], str], has_tools: bool, as_parts: bool
) -> CallForm:
    """Returns the first form in which the template accepts a sample call."""
    messages = [Message("user", ["Hi"]), Message("assistant", [], tool_calls=[_SAMPLE_CALL])]
    sample = TemplateInput(
        [message.for_template(as_parts) for message in messages],
        [_SAMPLE_TOOL.for_template()] if has_tools else [],
    )
    for as_text, ids in product((False, True), (IdForm.GIVEN, IdForm.SHORT)):
        try:
            prompt = run_template(CallForm(ids, as_text).apply(sample))
        except RequestError:
            continue
        if _named_id(_SAMPLE_CALL.name, 0) in prompt:
            return CallForm(IdForm.NAMED_BY_TURN, as_text)
        id_replaces_name = _SAMPLE_CALL.id in prompt and _SAMPLE_CALL.name not in prompt
        return CallForm(IdForm.NAMED if id_replaces_name else ids, as_text)
    return CallForm()


def _named_id(name: str, number: int) -> str:
    return f"functions.{name}:{number}"


def _short_id(call_id: str) -> str:
    if _SHORT_ID.fullmatch(call_id):
        return call_id
    return sha256(call_id.encode()).hexdigest()[:_SHORT_ID_LENGTH]


def _as_text(arguments: object) -> str:
    """Prefers the client's own text, which is what the model wrote and the prefix cache has."""
    if isinstance(arguments, ParsedArguments):
        return arguments.source_json
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
