"""Rewrites messages so that their text holds what a chat template would leave out."""

import json
from collections.abc import Iterable, Iterator
from enum import Flag, auto
from itertools import groupby
from typing import Any, NamedTuple

from router.outputs.parsers.tool_calls import ToolFormat

TemplateMessage = dict[str, Any]  # `content` is a text or a list of parts
TemplateContent = str | list[dict[str, Any]]


class TemplateInput(NamedTuple):
    """The messages and tools, as a chat template takes them."""

    messages: list[TemplateMessage]
    tools: list[dict[str, Any]]


class Rewrite(Flag):
    """The ways to move something that a template ignores into text that it writes."""

    TOOLS = auto()  # the tools go at the start of the first message
    CALLS = auto()  # past calls go after their message's text
    CALLS_APART = auto()  # a message with text and calls becomes two messages
    RESULTS = auto()  # a tool's message becomes the user's
    FIRST_SYSTEM = auto()  # an opening system message becomes the user's
    LATER_SYSTEM = auto()  # any later system message becomes the user's
    NAMES = auto()  # a speaker's name goes before the text


def rewrite(chat: TemplateInput, rewrites: Rewrite, tool_format: ToolFormat) -> TemplateInput:
    """Returns a changed copy of the chat. Calls are written so that `tool_format` parses them."""
    messages = chat.messages
    if Rewrite.NAMES in rewrites:
        named = named_messages(messages)
        messages = [
            _with_name(item) if index in named else item for index, item in enumerate(messages)
        ]
    messages = _results_in_call_order(messages)
    if Rewrite.CALLS in rewrites:
        messages = [_with_calls(message, tool_format) for message in messages]
    elif Rewrite.CALLS_APART in rewrites:
        messages = [item for message in messages for item in _split_calls(message)]
    messages = list(_into_user_turns(messages, rewrites))
    if Rewrite.TOOLS not in rewrites:
        return TemplateInput(messages, chat.tools)
    return TemplateInput(_with_tools(messages, chat.tools, tool_format), [])


def named_messages(messages: list[TemplateMessage]) -> set[int]:
    """Returns the indices of the messages whose `name` the model has to see.

    With only one assistant, its name tells the model nothing, and would be copied into answers.
    """
    assistants = {item.get("name") for item in messages if item["role"] == "assistant"} - {None}
    roles = ("system", "user", "assistant") if len(assistants) > 1 else ("system", "user")
    return {
        index for index, item in enumerate(messages) if "name" in item and item["role"] in roles
    }


def texts_of(message: TemplateMessage) -> list[str]:
    """Returns the texts of a message that are not blank."""
    content = message["content"]
    texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    return [text for text in texts if text and not text.isspace()]


def _results_in_call_order(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Sorts each run of results. Most templates write no ids, so order alone pairs them."""
    ordered: list[TemplateMessage] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        calls = ordered[-1].get("tool_calls", ()) if is_result and ordered else ()
        call_order = {call["id"]: index for index, call in enumerate(calls)}
        if all(item.get("tool_call_id") in call_order and not _has_media(item) for item in run):
            run.sort(key=lambda message: call_order[message["tool_call_id"]])
        ordered += run
    return ordered


def _has_media(message: TemplateMessage) -> bool:
    """A message with media must keep its place, because media fill the placeholders in order."""
    content = message["content"]
    return not isinstance(content, str) and any(part["type"] != "text" for part in content)


def _with_name(message: TemplateMessage) -> TemplateMessage:
    return _without(message, "name") | {
        "content": _join([f"{message['name']}: ", message["content"]])
    }


def _with_calls(message: TemplateMessage, tool_format: ToolFormat) -> TemplateMessage:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [
        _call(_json(item["name"]), _json(item["arguments"]), tool_format) for item in functions
    ]
    content = _join([message["content"], tool_format.separator.join(calls)], "\n")
    return _without(message, "tool_calls") | {"content": content}


def _split_calls(message: TemplateMessage) -> list[TemplateMessage]:
    if "tool_calls" not in message or not texts_of(message):
        return [message]
    nothing = message["content"][:0]
    calls = {"role": message["role"], "content": nothing, "tool_calls": message["tool_calls"]}
    return [_without(message, "tool_calls"), calls]


def _into_user_turns(
    messages: list[TemplateMessage], rewrites: Rewrite
) -> Iterator[TemplateMessage]:
    """Turns the messages that `rewrites` names into user messages, and joins adjacent ones."""

    def is_rewritten(index: int) -> bool:
        system = Rewrite.LATER_SYSTEM if index else Rewrite.FIRST_SYSTEM
        needed = {"tool": Rewrite.RESULTS, "system": system}.get(messages[index]["role"])
        return needed is not None and needed in rewrites

    def ends_up_as_user(index: int) -> bool:
        return is_rewritten(index) or messages[index]["role"] == "user"

    for _, group in groupby(range(len(messages)), ends_up_as_user):
        run = list(group)
        if any(map(is_rewritten, run)):
            contents = [_as_user_content(messages[index]) for index in run]
            yield {"role": "user", "content": _join(contents, "\n\n")}
        else:
            yield from (messages[index] for index in run)


def _as_user_content(message: TemplateMessage) -> TemplateContent:
    content: TemplateContent = message["content"]
    if message["role"] == "tool":
        return _join(["<tool_response>", content, "</tool_response>"], "\n")
    return content


def _with_tools(
    messages: list[TemplateMessage], tools: list[dict[str, Any]], tool_format: ToolFormat
) -> list[TemplateMessage]:
    lines = [
        "You can call these functions:",
        *(_json(tool["function"]) for tool in tools),
        "To call one, answer in this form:",
        _call("<its name>", "<a JSON object>", tool_format),
    ]
    first, *others = messages
    if first["role"] not in ("system", "user"):
        first, others = {"role": "user", "content": first["content"][:0]}, messages
    return [first | {"content": _join(["\n".join(lines), first["content"]], "\n\n")}, *others]


def _call(name: str, arguments: str, tool_format: ToolFormat) -> str:
    call = f'{{"name": {name}, "{tool_format.arguments_key}": {arguments}}}'
    return "\n".join((*tool_format.tags[:1], call, *tool_format.tags[1:]))


def _join(contents: list[TemplateContent], separator: str = "") -> TemplateContent:
    """Joins the contents that are not empty. The result is a list of parts if any of them is."""
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return separator.join(filter(None, texts))
    parts: list[dict[str, Any]] = []
    for content in contents:
        own = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if own := [part for part in own if part.get("text") != ""]:
            parts += [{"type": "text", "text": separator}, *own] if parts else own
    return list(_merge_texts(parts))


def _merge_texts(parts: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for is_text, run in groupby(parts, lambda part: part["type"] == "text"):
        if is_text:
            yield {"type": "text", "text": "".join(part["text"] for part in run)}
        else:
            yield from run


def _without(message: TemplateMessage, key: str) -> TemplateMessage:
    return {name: value for name, value in message.items() if name != key}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
