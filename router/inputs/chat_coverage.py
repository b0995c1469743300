"""Renders a chat so that the prompt holds all of it, whatever the template leaves out.

What a template writes can depend on the whole conversation. So it is first given a copy in which
every text, name, tool and call has a numbered marker. A marker that is missing from the result
shows which rewrite the real conversation needs.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from baton.core.errors import RequestError
from router.inputs.chat_rewrites import Chat, Message, Rewrite, named_messages, rewrite, texts_of
from router.outputs.parsers.tool_calls import ToolFormat

_MARKER = re.compile(r"batonmark(\d{1,9})x", re.IGNORECASE)
_NOTHING = Rewrite(0)


def render_whole(
    chat: Chat, fill: Callable[[Chat], str], form: ToolFormat, *, is_clients_template: bool
) -> str:
    """Returns the prompt, or raises a `RequestError` that names what cannot be shown.

    `fill` runs the template. A client's own template may leave out text as it likes, and its
    errors are final.
    """
    if not chat.tools and not any(map(_has_more_than_text, chat.messages)):
        text = fill(chat)
        if is_clients_template or _holds_every_text(text, chat.messages):
            return text
    probe = _Probe(chat, is_clients_template)
    return fill(rewrite(chat, probe.find_rewrites(fill, form), form))


def _has_more_than_text(message: Message) -> bool:
    return message["role"] == "tool" or "tool_calls" in message or "name" in message


def _holds_every_text(prompt: str, messages: list[Message]) -> bool:
    at = 0
    for message in messages:
        for text in map(str.strip, texts_of(message)):
            if (at := prompt.find(text, at)) < 0:
                return False
            at += len(text)
    return True


@dataclass(frozen=True, slots=True)
class _Item:
    """Something in a chat that the prompt has to hold."""

    field: str
    remedies: Sequence[Rewrite]  # to try in turn while the template leaves it out


class _Probe:
    def __init__(self, chat: Chat, is_clients_template: bool) -> None:
        self._is_clients_template = is_clients_template
        self._items: list[_Item] = []  # by the number of the marker
        has = {
            Rewrite.CALLS: any("tool_calls" in message for message in chat.messages),
            Rewrite.RESULTS: any(message["role"] == "tool" for message in chat.messages),
            Rewrite.TOOLS: bool(chat.tools),
        }
        self._tool_rewrites = [each for each in has if has[each]]
        named = named_messages(chat.messages)
        self._chat = Chat(
            [self._mark_message(each, at, at in named) for at, each in enumerate(chat.messages)],
            [self._mark_tool(tool, at) for at, tool in enumerate(chat.tools)],
        )

    def find_rewrites(self, fill: Callable[[Chat], str], form: ToolFormat) -> Rewrite:
        """Returns the rewrites with which the template writes every marker.

        Each round adds a rewrite, so there are at most as many rounds as kinds, and one more.
        """
        rewrites = _NOTHING
        while True:
            try:
                text = fill(rewrite(self._chat, rewrites, form))
            except RequestError:
                # A template that knows no tools may refuse their messages instead.
                remedy = _first_untried(self._tool_rewrites, rewrites)
                if self._is_clients_template or not remedy:
                    raise
                rewrites |= remedy
                continue
            found = set(map(int, _MARKER.findall(text)))
            missing = [item for number, item in enumerate(self._items) if number not in found]
            if not missing:
                return rewrites
            if not (remedy := self._remedy(missing, rewrites)):
                field = missing[0].field
                raise RequestError(
                    f"the chat template leaves out {field}, so the model would not see it; "
                    "remove it, or set --chat-template",
                    param=field,
                )
            rewrites |= remedy

    def _remedy(self, missing: list[_Item], tried: Rewrite) -> Rewrite:
        """Returns a rewrite for one missing item. It may bring back others, too."""
        remedies = [remedy for item in missing for remedy in item.remedies]
        return _first_untried([*remedies, *self._tool_rewrites], tried)

    def _marker(self, field: str, *remedies: Rewrite) -> str:
        self._items.append(_Item(field, remedies))
        return f"batonmark{len(self._items) - 1}x"

    def _mark_tool(self, tool: dict[str, Any], at: int) -> dict[str, Any]:
        name = tool["function"]["name"] + self._marker(f"tools.{at}", Rewrite.TOOLS)
        return tool | {"function": tool["function"] | {"name": name}}

    def _mark_message(self, message: Message, at: int, needs_name: bool) -> Message:
        field, marked = f"messages.{at}", dict(message)
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._mark_call(call, f"{field}.tool_calls") for call in calls]
        if message["role"] == "tool" or not self._is_clients_template:
            marked["content"] = self._mark_content(message, at)
        if needs_name and not self._is_clients_template:
            marked["name"] += self._marker(f"{field}.name", Rewrite.NAMES)
        return marked

    def _mark_content(self, message: Message, at: int) -> object:
        remedies = {
            "tool": [Rewrite.RESULTS],
            "system": [Rewrite.LATER_SYSTEM if at else Rewrite.FIRST_SYSTEM],
            "assistant": [Rewrite.CALLS_APART] if "tool_calls" in message else [],
        }.get(message["role"], [])

        def mark(text: str) -> str:
            # At its end, since templates cut past thinking off the start. An empty result counts.
            counts = text.strip() or message["role"] == "tool"
            return text + self._marker(f"messages.{at}.content", *remedies) if counts else text

        if isinstance(content := message["content"], str):
            return mark(content)
        return [part | {"text": mark(part["text"])} if "text" in part else part for part in content]

    def _mark_call(self, call: dict[str, Any], field: str) -> dict[str, Any]:
        """Marks the arguments, or the name if there are none."""
        function, marker = call["function"], self._marker(field, Rewrite.CALLS)
        if not (arguments := function["arguments"]):
            return call | {"function": function | {"name": function["name"] + marker}}
        marked = dict.fromkeys(arguments, marker) if isinstance(arguments, dict) else marker
        return call | {"function": function | {"arguments": marked}}


def _first_untried(rewrites: Sequence[Rewrite], tried: Rewrite) -> Rewrite:
    return next((each for each in rewrites if each not in tried), _NOTHING)
