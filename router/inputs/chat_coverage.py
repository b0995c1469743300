"""Makes sure that a rendered prompt holds the whole conversation.

Many templates silently drop tools, tool results, names or system messages, and what they drop can
depend on the conversation. So the template first gets a copy in which every text, name, tool and
call has a numbered marker. A marker that is missing from the result shows which rewrite the real
conversation needs. If the template refuses the copy, rewrites are added until it accepts it, and
then those that it can do without are taken back.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from baton.core.errors import RequestError
from router.inputs.chat_rewrites import (
    Rewrite,
    TemplateInput,
    TemplateMessage,
    named_messages,
    rewrite,
    texts_of,
)
from router.outputs.parsers.answer_formats import CallSyntax

_MARKER = re.compile(r"batonmark(\d{1,9})x", re.IGNORECASE)
_NOTHING = Rewrite(0)
# What to try when a template raises an error, from the smallest change to the largest.
_FOR_REFUSALS = (
    Rewrite.TOOL_DEFAULTS,
    Rewrite.PLAIN_SCHEMAS,
    Rewrite.OBJECT_ARGUMENTS,
    Rewrite.NO_BLANK_TURNS,
    Rewrite.JOINED_TURNS,
    Rewrite.ONE_CALL_EACH,
    Rewrite.LATER_SYSTEM,
    Rewrite.ANSWERED_RESULTS,
    Rewrite.OPENING_USER,
    Rewrite.FIRST_SYSTEM,
    Rewrite.CALLS_APART,
)


def render_all_content(
    chat: TemplateInput,
    run_template: Callable[[TemplateInput], str],
    tool_format: CallSyntax,
    *,
    messages_field: str,
    is_client_template: bool,
) -> str:
    """Returns the prompt, or raises a `RequestError` that names what cannot be shown.

    A client's own template is allowed to leave out text, and its errors are not worked around.
    """
    if not (chat.tools or chat.documents or any(map(_has_more_than_text, chat.messages))):
        if is_client_template:
            return run_template(chat)
        with suppress(RequestError):
            if _holds_every_text(text := run_template(chat), chat.messages):
                return text
    marked = _MarkedChat(chat, messages_field, is_client_template)
    return run_template(rewrite(chat, marked.find_rewrites(run_template, tool_format), tool_format))


def _has_more_than_text(message: TemplateMessage) -> bool:
    return message["role"] == "tool" or "tool_calls" in message or "name" in message


def _holds_every_text(prompt: str, messages: list[TemplateMessage]) -> bool:
    offset = 0
    for message in messages:
        for text in map(str.strip, texts_of(message)):
            if (offset := prompt.find(text, offset)) < 0:
                return False
            offset += len(text)
    return True


@dataclass(frozen=True, slots=True)
class _Item:
    """Something in a chat that the prompt has to hold."""

    field: str
    remedies: Sequence[Rewrite]  # to try in turn while the template leaves it out


class _MarkedChat:
    """A copy of a chat with a marker in every item, to find out what a template leaves out."""

    def __init__(self, chat: TemplateInput, messages_field: str, is_client_template: bool) -> None:
        self._messages_field = messages_field
        self._is_client_template = is_client_template
        self._items: list[_Item] = []  # by the number of the marker
        has = {
            Rewrite.CALLS: any("tool_calls" in message for message in chat.messages),
            Rewrite.RESULTS: any(message["role"] == "tool" for message in chat.messages),
            Rewrite.TOOLS: bool(chat.tools),
        }
        self._tool_rewrites = [kind for kind, is_present in has.items() if is_present]
        named = named_messages(chat.messages)
        self._chat = TemplateInput(
            [
                self._mark_message(item, index, index in named)
                for index, item in enumerate(chat.messages)
            ],
            [self._mark_tool(tool, index) for index, tool in enumerate(chat.tools)],
            [self._mark_document(item, index) for index, item in enumerate(chat.documents)],
        )

    def find_rewrites(
        self, run_template: Callable[[TemplateInput], str], tool_format: CallSyntax
    ) -> Rewrite:
        """Returns the rewrites with which the template writes every marker.

        Each kind of rewrite is added at most once, and taken back at most once.
        """

        def left_out(rewrites: Rewrite) -> list[_Item]:
            text = run_template(rewrite(self._chat, rewrites, tool_format))
            found = set(map(int, _MARKER.findall(text)))
            return [item for number, item in enumerate(self._items) if number not in found]

        # A template that knows no tools may refuse their messages instead.
        for_refusals = [*_FOR_REFUSALS, *self._tool_rewrites]
        rewrites, added = _NOTHING, list[Rewrite]()
        while True:
            try:
                if not (missing := left_out(rewrites)):
                    break
            except RequestError:
                remedy = _first_untried(for_refusals, rewrites)
                if self._is_client_template or not remedy:
                    raise
                rewrites |= remedy
                added.append(remedy)
                continue
            if not (remedy := self._remedy(missing, rewrites)):
                field = missing[0].field
                raise RequestError(
                    f"the chat template leaves out {field}, so the model would not see it; "
                    "remove it, or set --chat-template",
                    param=field,
                )
            rewrites |= remedy
            added.append(remedy)
        for kind in reversed(added[:-1]):  # the last one made the difference
            with suppress(RequestError):
                if not left_out(rewrites & ~kind):
                    rewrites &= ~kind
        return rewrites

    def _remedy(self, missing: list[_Item], tried: Rewrite) -> Rewrite:
        """Returns a rewrite for one missing item. It may bring back others, too."""
        remedies = [remedy for item in missing for remedy in item.remedies]
        return _first_untried([*remedies, *self._tool_rewrites], tried)

    def _marker(self, field: str, *remedies: Rewrite) -> str:
        self._items.append(_Item(field, remedies))
        return f"batonmark{len(self._items) - 1}x"

    def _mark_tool(self, tool: dict[str, Any], index: int) -> dict[str, Any]:
        name = tool["function"]["name"] + self._marker(f"tools.{index}", Rewrite.TOOLS)
        return tool | {"function": tool["function"] | {"name": name}}

    def _mark_document(self, document: Mapping[str, str], index: int) -> Mapping[str, str]:
        """Marks the longest value, which is the document's text whatever its key is."""
        if not any(document.values()):
            return document
        key = max(document, key=lambda key: len(document[key]))
        marker = self._marker(f"documents.{index}", Rewrite.DOCUMENTS)
        return {**document, key: document[key] + marker}

    def _mark_message(
        self, message: TemplateMessage, index: int, needs_name: bool
    ) -> TemplateMessage:
        field, marked = f"{self._messages_field}.{index}", dict(message)
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._mark_call(call, f"{field}.tool_calls") for call in calls]
        if message["role"] == "tool" or not self._is_client_template:
            marked["content"] = self._mark_content(message, index)
        if needs_name and not self._is_client_template:
            marked["name"] += self._marker(f"{field}.name", Rewrite.NAMES)
        return marked

    def _mark_content(self, message: TemplateMessage, index: int) -> object:
        remedies = {
            "tool": [Rewrite.RESULTS],
            "system": [Rewrite.LATER_SYSTEM if index else Rewrite.FIRST_SYSTEM],
            "assistant": [Rewrite.CALLS_APART] if "tool_calls" in message else [],
        }.get(message["role"], [])

        def mark(text: str) -> str:
            # The marker goes last, since templates cut old reasoning off the start of a text.
            # An empty tool result is marked too.
            counts = text.strip() or message["role"] == "tool"
            return (
                text + self._marker(f"{self._messages_field}.{index}.content", *remedies)
                if counts
                else text
            )

        if isinstance(content := message["content"], str):
            return mark(content)
        return [part | {"text": mark(part["text"])} if "text" in part else part for part in content]

    def _mark_call(self, call: dict[str, Any], field: str) -> dict[str, Any]:
        """Marks the arguments, or the name if there are none."""
        function = call["function"]
        remedies = Rewrite.OBJECT_ARGUMENTS, Rewrite.ONE_CALL_EACH, Rewrite.CALLS
        marker = self._marker(field, *remedies)
        if not (arguments := function["arguments"]):
            return call | {"function": function | {"name": function["name"] + marker}}
        marked = dict.fromkeys(arguments, marker) if isinstance(arguments, dict) else marker
        return call | {"function": function | {"arguments": marked}}


def _first_untried(rewrites: Sequence[Rewrite], tried: Rewrite) -> Rewrite:
    return next((kind for kind in rewrites if kind not in tried), _NOTHING)
