"""Writes into the messages' text what a chat template does not write itself."""

import json
from collections.abc import Iterable, Iterator
from enum import Flag, auto
from itertools import groupby
from typing import Any, NamedTuple

from router.outputs.parsers.tool_calls import ToolFormat

Message = dict[str, Any]  # as a template takes it: `content` is a text or a list of parts
Content = str | list[dict[str, Any]]


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]]


class Rewrite(Flag):
    TOOLS = auto()  # the tools go at the start of the first message
    CALLS = auto()  # past calls go after their message's text
    CALLS_APART = auto()  # a message with text and calls becomes two messages
    RESULTS = auto()  # a tool's message becomes the user's
    FIRST_SYSTEM = auto()  # an opening system message becomes the user's
    LATER_SYSTEM = auto()  # and so do the others
    NAMES = auto()  # a speaker's name goes before the text


def rewrite(chat: Chat, rewrites: Rewrite, form: ToolFormat) -> Chat:
    """Returns a changed copy of the chat. `form` is the format in which calls are read back."""
    messages = chat.messages
    if Rewrite.NAMES in rewrites:
        named = named_messages(messages)
        messages = [_with_name(each) if at in named else each for at, each in enumerate(messages)]
    messages = _results_in_call_order(messages)
    if Rewrite.CALLS in rewrites:
        messages = [_with_calls(message, form) for message in messages]
    elif Rewrite.CALLS_APART in rewrites:
        messages = [each for message in messages for each in _split_calls(message)]
    messages = list(_into_user_turns(messages, rewrites))
    if Rewrite.TOOLS not in rewrites:
        return Chat(messages, chat.tools)
    return Chat(_with_tools(messages, chat.tools, form), [])


def named_messages(messages: list[Message]) -> set[int]:
    """Returns the indices of the messages whose `name` the model has to see.

    A lone assistant's name tells the model nothing, and it would copy the name into its answers.
    """
    assistants = {each.get("name") for each in messages if each["role"] == "assistant"} - {None}
    roles = ("system", "user", "assistant") if len(assistants) > 1 else ("system", "user")
    return {at for at, each in enumerate(messages) if "name" in each and each["role"] in roles}


def texts_of(message: Message) -> list[str]:
    """Returns the texts of a message that are not blank."""
    content = message["content"]
    texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    return [text for text in texts if text and not text.isspace()]


def _results_in_call_order(messages: list[Message]) -> list[Message]:
    """Sorts each run of results. Most templates write no ids, so order alone pairs them."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        calls = ordered[-1].get("tool_calls", ()) if is_result and ordered else ()
        places = {call["id"]: at for at, call in enumerate(calls)}
        if all(each.get("tool_call_id") in places and not _has_media(each) for each in run):
            run.sort(key=lambda message: places[message["tool_call_id"]])
        ordered += run
    return ordered


def _has_media(message: Message) -> bool:
    """Such a message keeps its place, because pictures fill the placeholders in order."""
    content = message["content"]
    return not isinstance(content, str) and any(part["type"] != "text" for part in content)


def _with_name(message: Message) -> Message:
    return _without(message, "name") | {
        "content": _join([f"{message['name']}: ", message["content"]])
    }


def _with_calls(message: Message, form: ToolFormat) -> Message:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [_call(_json(each["name"]), _json(each["arguments"]), form) for each in functions]
    content = _join([message["content"], form.separator.join(calls)], "\n")
    return _without(message, "tool_calls") | {"content": content}


def _split_calls(message: Message) -> list[Message]:
    if "tool_calls" not in message or not texts_of(message):
        return [message]
    nothing = message["content"][:0]
    calls = {"role": message["role"], "content": nothing, "tool_calls": message["tool_calls"]}
    return [_without(message, "tool_calls"), calls]


def _into_user_turns(messages: list[Message], rewrites: Rewrite) -> Iterator[Message]:
    """Gives the user the messages that `rewrites` names, joined with the user's next to them."""

    def moves(at: int) -> bool:
        system = Rewrite.LATER_SYSTEM if at else Rewrite.FIRST_SYSTEM
        needed = {"tool": Rewrite.RESULTS, "system": system}.get(messages[at]["role"])
        return needed is not None and needed in rewrites

    indices = range(len(messages))
    for _, group in groupby(indices, lambda at: moves(at) or messages[at]["role"] == "user"):
        run = list(group)
        if any(map(moves, run)):
            contents = [_as_users_content(messages[at]) for at in run]
            yield {"role": "user", "content": _join(contents, "\n\n")}
        else:
            yield from (messages[at] for at in run)


def _as_users_content(message: Message) -> Content:
    content: Content = message["content"]
    if message["role"] == "tool":
        return _join(["<tool_response>", content, "</tool_response>"], "\n")
    return content


def _with_tools(
    messages: list[Message], tools: list[dict[str, Any]], form: ToolFormat
) -> list[Message]:
    lines = [
        "You can call these functions:",
        *(_json(tool["function"]) for tool in tools),
        "To call one, answer in this form:",
        _call("<its name>", "<a JSON object>", form),
    ]
    first, *others = messages
    if first["role"] not in ("system", "user"):
        first, others = {"role": "user", "content": first["content"][:0]}, messages
    return [first | {"content": _join(["\n".join(lines), first["content"]], "\n\n")}, *others]


def _call(name: str, arguments: str, form: ToolFormat) -> str:
    call = f'{{"name": {name}, "{form.arguments_key}": {arguments}}}'
    return "\n".join((*form.tags[:1], call, *form.tags[1:]))


def _join(contents: list[Content], separator: str = "") -> Content:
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


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
