"""Rewrites messages so that a chat template accepts them, and leaves nothing out."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Flag, auto
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from router.inputs.conversation import REASONING_KEYS
from router.outputs.parsers.answer_formats import CallSyntax

TemplateMessage = dict[str, Any]  # `content` is a text or a list of parts
TemplateContent = str | list[dict[str, Any]]

_FILLER = "..."  # the text of a turn that only the template needs; some refuse an empty one
_TOOL_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}


class TemplateInput(NamedTuple):
    """The messages, tools and documents, as a chat template takes them."""

    messages: list[TemplateMessage]
    tools: list[dict[str, Any]]
    documents: Sequence[Mapping[str, str]] = ()


class Rewrite(Flag):
    """The ways to change a chat that a template refuses, or of which it ignores a part."""

    TOOLS = auto()  # the tools go at the start of the first message
    CALLS = auto()  # past calls go after their message's text
    CALLS_APART = auto()  # a message with text and calls becomes two messages
    RESULTS = auto()  # a tool's message becomes the user's
    FIRST_SYSTEM = auto()  # an opening system message becomes the user's
    LATER_SYSTEM = auto()  # any later system message becomes the user's
    NAMES = auto()  # a speaker's name goes before the text
    DOCUMENTS = auto()  # the documents go at the start of the first message
    TOOL_DEFAULTS = auto()  # a tool with no description or no parameters gets empty ones
    PLAIN_SCHEMAS = auto()  # a tool's schema says the same in forms that more templates can read
    OBJECT_ARGUMENTS = auto()  # arguments that are no object, as in a cut-off call, go into one
    ONE_CALL_EACH = auto()  # each call becomes a message of its own, followed by its result
    NO_BLANK_TURNS = auto()  # a message with nothing in it is dropped, unless it is the last
    JOINED_TURNS = auto()  # adjacent messages of one role become one
    OPENING_USER = auto()  # a filler goes before a conversation that the user does not open
    ANSWERED_RESULTS = auto()  # a filler goes between a tool's result and the user's next message


def rewrite(chat: TemplateInput, rewrites: Rewrite, tool_format: CallSyntax) -> TemplateInput:
    """Returns a changed copy of the chat. Calls are written so that `tool_format` parses them."""
    messages = chat.messages
    if Rewrite.NAMES in rewrites:
        named = named_messages(messages)
        messages = [
            _with_name(item) if index in named else item for index, item in enumerate(messages)
        ]
    messages = _results_in_call_order(messages)
    if Rewrite.NO_BLANK_TURNS in rewrites:
        messages = list(_without_blank_turns(messages))
    if Rewrite.OBJECT_ARGUMENTS in rewrites:
        messages = list(map(_with_object_arguments, messages))
    if Rewrite.CALLS in rewrites:
        messages = [_with_calls(message, tool_format) for message in messages]
    if Rewrite.JOINED_TURNS in rewrites:
        messages = _results_in_call_order(_joined_turns(messages))
    if Rewrite.ONE_CALL_EACH in rewrites and Rewrite.CALLS not in rewrites:
        messages = list(_one_call_each(messages))
    if Rewrite.CALLS_APART in rewrites:
        messages = [item for message in messages for item in _split_calls(message)]
    messages = list(_into_user_turns(messages, rewrites))
    if Rewrite.ANSWERED_RESULTS in rewrites:
        messages = list(_with_answered_results(messages))
    tools, documents = chat.tools, chat.documents
    if Rewrite.DOCUMENTS in rewrites:
        lines = ["You can use these documents:", *map(_json, documents)]
        messages, documents = _with_preface(messages, lines), ()
    if Rewrite.TOOLS in rewrites:
        messages, tools = _with_tools(messages, tools, tool_format), []
    if Rewrite.TOOL_DEFAULTS in rewrites:
        tools = list(map(_with_defaults, tools))
    if Rewrite.PLAIN_SCHEMAS in rewrites:
        tools = list(map(_with_plain_schema, tools))
    if Rewrite.OPENING_USER in rewrites:
        messages = _with_opening_user(messages)
    return TemplateInput(messages, tools, documents)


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
        if (indices := _call_indices(calls, run)) and not any(map(_has_media, run)):
            run = [run[at] for at in sorted(range(len(run)), key=indices.__getitem__)]
        ordered += run
    return ordered


def _call_indices(calls: Sequence[dict[str, Any]], results: list[TemplateMessage]) -> list[int]:
    """Returns the index of each result's call, or nothing if some result has no call.

    Calls that share an id are answered in order.
    """
    by_id = defaultdict[object, deque[int]](deque)
    for index, call in enumerate(calls):
        by_id[call["id"]].append(index)
    indices = []
    for result in results:
        if not (waiting := by_id.get(result.get("tool_call_id"))):
            return []
        indices.append(waiting.popleft() if len(waiting) > 1 else waiting[0])
    return indices


def _has_media(message: TemplateMessage) -> bool:
    """A message with media must keep its place, because media fill the placeholders in order."""
    content = message["content"]
    return not isinstance(content, str) and any(part["type"] != "text" for part in content)


def _without_blank_turns(messages: list[TemplateMessage]) -> Iterator[TemplateMessage]:
    """A message with only reasoning stays, with a filler unless it can be joined to the next."""
    for message, following in pairwise(messages):
        is_tool_use = message["role"] == "tool" or "tool_calls" in message
        if is_tool_use or texts_of(message) or _has_media(message):
            yield message
        elif REASONING_KEYS[0] in message:
            can_join = following["role"] == message["role"]
            yield message if can_join else message | _filler(message["role"], message)
    yield messages[-1]


def _with_defaults(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    return tool | {"function": {"name": function["name"]} | _TOOL_DEFAULTS | function}


def _with_plain_schema(tool: dict[str, Any]) -> dict[str, Any]:
    if "parameters" not in (function := tool["function"]):
        return tool
    return tool | {"function": function | {"parameters": _plain_schema(function["parameters"])}}


def _plain_schema(schema: object) -> object:
    """Rewrites two forms on which templates fail.

    Hermes 3's recurses without end on the type `null`, alone or in a list. gpt-oss's takes the
    default of an `enum` or a `oneOf` for a string.
    """
    if not isinstance(schema, Mapping):
        return schema
    plain = dict(schema)
    if isinstance(properties := plain.get("properties"), Mapping):
        plain["properties"] = {name: _plain_schema(each) for name, each in properties.items()}
    for key in plain.keys() & {"items", "additionalProperties"}:
        plain[key] = _plain_schema(plain[key])
    if plain.keys() & {"enum", "oneOf"} and not isinstance(plain.get("default", ""), str):
        default = f"Default: {_json(plain.pop('default'))}"
        plain["description"] = f"{plain.get('description') or ''} {default}".lstrip()
    declared = plain.get("type")
    if (declared == "null" or isinstance(declared, list)) and "anyOf" not in plain:
        del plain["type"]
        names = declared if isinstance(declared, list) else [declared]
        plain["anyOf"] = [{"type": name} for name in names]
    return plain


def _with_object_arguments(message: TemplateMessage) -> TemplateMessage:
    def converted(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(arguments := call["function"]["arguments"], dict):
            return call
        return call | {"function": call["function"] | {"arguments": {"arguments": arguments}}}

    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": list(map(converted, message["tool_calls"]))}


def _one_call_each(messages: list[TemplateMessage]) -> Iterator[TemplateMessage]:
    """Puts each call just before its result. Results that name no call are paired by position."""
    calls: list[dict[str, Any]] = []
    waiting = deque[TemplateMessage]()  # the messages for the last of `calls`
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        indices = is_result and _call_indices(calls, run)
        for index, message in zip(indices or range(len(run)), run, strict=True):
            while waiting and (not is_result or len(calls) - len(waiting) <= index):
                yield waiting.popleft()
            if not is_result and (calls := message.get("tool_calls", [])):
                blank = {"role": message["role"], "content": message["content"][:0]}
                waiting.extend(blank | {"tool_calls": [call]} for call in calls[1:])
                yield message | {"tool_calls": calls[:1]}
            else:
                yield message
    yield from waiting


def _joined_turns(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    joined: list[TemplateMessage] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        if len(run := list(group)) == 1 or role == "tool":
            joined += run
            continue
        message = {key: value for item in run for key, value in item.items()}
        message["content"] = _join([item["content"] for item in run], "\n\n")
        if calls := [call for item in run for call in item.get("tool_calls", ())]:
            message["tool_calls"] = calls
        if thoughts := [item[REASONING_KEYS[0]] for item in run if REASONING_KEYS[0] in item]:
            message |= dict.fromkeys(REASONING_KEYS, "\n\n".join(thoughts))
        joined.append(message)
    return joined


def _with_answered_results(messages: list[TemplateMessage]) -> Iterator[TemplateMessage]:
    for index, message in enumerate(messages):
        if index and message["role"] == "user" and messages[index - 1]["role"] == "tool":
            yield _filler("assistant", message)
        yield message


def _with_opening_user(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    roles = [message["role"] for message in messages]
    first = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
    if roles[first : first + 1] == ["user"]:
        return messages
    return [*messages[:first], _filler("user", messages[0]), *messages[first:]]


def _filler(role: str, neighbour: TemplateMessage) -> TemplateMessage:
    """The content is a list of parts if the neighbour's is."""
    return {"role": role, "content": _join([neighbour["content"][:0], _FILLER])}


def _with_name(message: TemplateMessage) -> TemplateMessage:
    return _without(message, "name") | {
        "content": _join([f"{message['name']}: ", message["content"]])
    }


def _with_calls(message: TemplateMessage, tool_format: CallSyntax) -> TemplateMessage:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = tool_format.write((item["name"], item["arguments"]) for item in functions)
    content = _join([message["content"], calls], "\n")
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
    messages: list[TemplateMessage], tools: list[dict[str, Any]], tool_format: CallSyntax
) -> list[TemplateMessage]:
    lines = [
        "You can call these functions:",
        *(_json(tool["function"]) for tool in tools),
        "To call one, answer in this form:",
        tool_format.example(),
    ]
    return _with_preface(messages, lines)


def _with_preface(messages: list[TemplateMessage], lines: list[str]) -> list[TemplateMessage]:
    first, *others = messages
    if first["role"] not in ("system", "user"):
        first, others = {"role": "user", "content": first["content"][:0]}, messages
    return [first | {"content": _join(["\n".join(lines), first["content"]], "\n\n")}, *others]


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
