"""Parses tool calls in any `ToolFormat`, as their text arrives."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from router.outputs.parsers.delimited import copy_delimited_object
from router.outputs.parsers.event_buffer import EventBuffer
from router.outputs.parsers.reader import SPACE, Parsing, TextReader
from router.outputs.parsers.tool_calls import (
    KEYWORD_RUN,
    TAGGED_KEY_RUN,
    DelimitedArguments,
    JsonArguments,
    JsonCall,
    KeywordArguments,
    NamedCall,
    TaggedArguments,
    ToolFormat,
    to_json,
)
from router.outputs.parsers.values import (
    ALL_BUT_STRING,
    ALL_TYPES,
    copy_object,
    held_object,
    literal_as_json,
    read_literal,
    read_string,
    value_as_json,
)

OTHER_PARAMETERS = ""  # in `CallOptions.literal_types`, stands for those that are not listed

_SEPARATORS = re.compile(r"[;, \t\r\n]*")


@dataclass(frozen=True)
class CallOptions:
    """What the parser needs to know about a request's tools."""

    # For arguments in tags, by tool and parameter: the JSON types that are read as literals.
    # A value that is none of them is a string.
    literal_types: Mapping[str, Mapping[str, frozenset[str]]] = field(default_factory=dict)
    # If given, the answer either starts with a call of one of these tools, or is all text.
    exclusive_names: frozenset[str] | None = None


class _Outcome(Enum):
    NO_CALL = auto()  # nothing was emitted
    UNFINISHED = auto()  # a call was emitted, and its arguments are cut off or malformed
    COMPLETE = auto()


class CallParser:
    """Reads calls from `reader` into `output`. What only looks like a call becomes content.

    A call is emitted once it has a name and its arguments have begun. It cannot be taken back, so
    arguments that turn out malformed or cut off are passed on as they are.
    """

    def __init__(
        self, tools: ToolFormat, options: CallOptions, reader: TextReader, output: EventBuffer
    ) -> None:
        self._format = tools
        self._options = options
        self._reader = reader
        self._output = output

    def read_answer(self) -> Parsing[None]:
        """Reads all of the text, as content and calls."""
        reader, content, trigger = self._reader, self._output.content, self._format.trigger
        if trigger and self._options.exclusive_names is None:
            if (alias := self._format.trigger_alias) and (yield from reader.is_next(alias)):
                yield from self.read_calls("")
            while lead := (yield from reader.copy_before(trigger, content)):
                yield from self.read_calls(lead.removesuffix(trigger))
        else:
            lead = yield from reader.take_run(SPACE)
            lead += yield from reader.take(self._format.optional_prefix)
            yield from self.read_calls(lead)
            yield from reader.copy_rest(content)

    def read_calls(self, lead: str) -> Parsing[bool]:
        """Reads adjacent calls, and returns whether all that it read was complete calls.

        `lead` is what the caller has consumed before them. It is content if there is no call.
        """
        reader, tools = self._reader, self._format
        opening, are_complete = tools.around_calls[0] + tools.around_call[0], True
        recording = reader.start_recording()
        while (yield from self._expect(opening)):
            if (outcome := (yield from self._read_call())) is _Outcome.NO_CALL:
                break
            are_complete &= outcome is _Outcome.COMPLETE
            reader.stop_recording(recording)
            for word in self._words(tools.around_call[1]):  # models omit and repeat closing tags
                while (yield from reader.take_word(word)):
                    pass
            lead, opening, recording = "", tools.around_call[0], reader.start_recording()
            yield from reader.take_run(_SEPARATORS)
            if (yield from reader.take(tools.around_calls[1])) or not (yield from reader.peek()):
                reader.stop_recording(recording)
                yield from reader.take_word(tools.optional_suffix)
                yield from reader.take_run(SPACE)
                return are_complete
        self._output.content(lead + reader.stop_recording(recording))
        return False

    def _words(self, text: str) -> list[str]:
        return [piece for piece in self._format.pieces(text) if not piece.isspace()]

    def _expect(self, text: str) -> Parsing[bool]:
        """Reads `text`, with any white space before its words. The trigger may be repeated."""
        for word in self._words(text):
            alias = self._format.trigger_alias if word == self._format.trigger else ""
            if not (yield from self._reader.take_word(word)) and not (
                yield from self._reader.take(alias)
            ):
                return False
            while word == self._format.trigger and (yield from self._reader.take_word(word)):
                pass
        return True

    def _is_name(self, name: str) -> bool:
        names = self._options.exclusive_names
        # An escape can spell a lone surrogate.
        return bool(name) and name.isprintable() and (names is None or name in names)

    def _emit(self, name: str, arguments: str) -> _Outcome:
        self._output.start_call(name)
        self._output.arguments(arguments)
        return _Outcome.COMPLETE

    def _read_call(self) -> Parsing[_Outcome]:
        call = self._format.call
        return self._read_json_call() if isinstance(call, JsonCall) else self._read_named_call(call)

    def _read_json_call(self) -> Parsing[_Outcome]:
        reader = self._reader
        name, early_arguments = "", ""
        has_member = yield from reader.take_word("{")
        while has_member and (key := (yield from read_string(reader))):
            if not (yield from reader.take_word(":")):
                break
            if key == "name" and not name:
                if not self._is_name(name := (yield from read_string(reader)) or ""):
                    break
            elif key in ("arguments", "parameters") and not early_arguments:
                if name:
                    if (outcome := (yield from self._read_object(name))) is _Outcome.COMPLETE:
                        yield from self._finish_json_call()
                    return outcome
                if not (early_arguments := (yield from self._read_whole_object())):
                    break
            elif key not in ("type", "id") or (yield from read_string(reader)) is None:
                break
            # With no tag to mark a call, `{"name": "Ada"}` is just an answer.
            is_call = name and (early_arguments or self._format.trigger)
            if is_call and (yield from reader.take_word("}")):
                return self._emit(name, early_arguments or "{}")
            has_member = yield from reader.take_word(",")
        return _Outcome.NO_CALL

    def _finish_json_call(self) -> Parsing[None]:
        """Reads what follows the arguments. An `id` is dropped, and other members are content."""
        reader = self._reader
        while (yield from reader.take_word(",")):
            recording = reader.start_recording()
            is_known = (
                (yield from read_string(reader)) in ("type", "id")
                and (yield from reader.take_word(":"))
                and (yield from read_string(reader)) is not None
            )
            text = reader.stop_recording(recording)
            if not is_known:
                self._output.content("," + text)
                return
        yield from reader.take("}")

    def _read_object(self, name: str) -> Parsing[_Outcome]:
        """Emits a call with the JSON arguments that come next. An object is streamed."""
        if (yield from self._reader.take_word("{")):
            self._output.start_call(name)
            is_closed = yield from copy_object(self._reader, self._output.arguments)
            return _Outcome.COMPLETE if is_closed else _Outcome.UNFINISHED
        arguments = yield from self._read_whole_object()
        return self._emit(name, arguments) if arguments else _Outcome.NO_CALL

    def _read_whole_object(self) -> Parsing[str]:
        """Reads an object, a string that holds one, or null. Returns the object, or else ""."""
        reader = self._reader
        if (yield from reader.take_word("{")):
            pieces: list[str] = []
            yield from copy_object(reader, pieces.append)
            return "".join(pieces)
        if (yield from reader.take("null")):
            return "{}"
        text = yield from read_string(reader)
        return "" if text is None else held_object(text)

    def _read_named_call(self, call: NamedCall) -> Parsing[_Outcome]:
        reader = self._reader
        yield from reader.take_run(SPACE)
        name = yield from reader.take_run(call.name_run)
        if (yield from reader.take(call.id_mark)):
            yield from reader.take_run(call.name_run)
        if not (self._is_name(name) and (yield from self._expect(call.after_name))):
            return _Outcome.NO_CALL
        match call.arguments:
            case JsonArguments():
                if (yield from self._is_at_closing()):
                    return self._emit(name, "{}")
                return (yield from self._read_object(name))
            case KeywordArguments():
                return (yield from self._read_keywords(name))
            case TaggedArguments() as syntax:
                return (yield from self._read_tagged(name, syntax))
            case DelimitedArguments(quote):
                return (yield from self._read_delimited(name, quote))

    def _read_delimited(self, name: str, quote: str) -> Parsing[_Outcome]:
        if (yield from self._is_at_closing()):
            return self._emit(name, "{}")
        if not (yield from self._reader.take("{")):
            return _Outcome.NO_CALL
        self._output.start_call(name)
        is_closed = yield from copy_delimited_object(self._reader, quote, self._output.arguments)
        return _Outcome.COMPLETE if is_closed else _Outcome.UNFINISHED

    def _is_at_closing(self) -> Parsing[bool]:
        """Skips white space, and returns whether any part of a call's end comes next."""
        yield from self._reader.take_run(SPACE)
        for word in self._words(f"{self._format.around_call[1]} {self._format.around_calls[1]}"):
            if (yield from self._reader.is_next(word)):
                return True
        return False

    def _read_keywords(self, name: str) -> Parsing[_Outcome]:
        """Emits the call only when it is whole, since no tag tells it from an answer."""
        reader, members = self._reader, []
        while not (yield from self._is_at_closing()):
            key = yield from reader.take_run(KEYWORD_RUN)
            if not (key and (yield from reader.take_word("="))):
                return _Outcome.NO_CALL
            if not (value := literal_as_json((yield from read_literal(reader)))):
                return _Outcome.NO_CALL
            members.append(f"{to_json(key)}: {value}")
            yield from reader.take(",")
        return self._emit(name, "{" + ", ".join(members) + "}")

    def _read_tagged(self, name: str, syntax: TaggedArguments) -> Parsing[_Outcome]:
        reader, output = self._reader, self._output
        if (yield from self._is_at_closing()):
            return self._emit(name, "{}")
        key_tag, types = (
            self._words(syntax.before_key)[0],
            self._options.literal_types.get(name, {}),
        )
        if not (yield from reader.is_next(key_tag)):
            return _Outcome.NO_CALL
        output.start_call(name)
        output.arguments("{")
        comma = ""
        while (yield from reader.is_next(key_tag)):
            yield from self._expect(syntax.before_key)
            key = yield from reader.take_run(TAGGED_KEY_RUN)
            if not (yield from self._expect(syntax.before_value)):
                return _Outcome.UNFINISHED
            literal_types = types.get(key, types.get(OTHER_PARAMETERS, ALL_BUT_STRING))
            if marks := syntax.type_marks:
                is_string = yield from reader.take_word(marks[0])
                if not (is_string or (yield from reader.take(marks[1]))):
                    return _Outcome.UNFINISHED
                literal_types = frozenset() if is_string else ALL_TYPES
            output.arguments(f"{comma}{to_json(key)}: ")
            if not (yield from self._read_tagged_value(syntax, literal_types)):
                return _Outcome.UNFINISHED
            comma = ", "
            yield from reader.take_run(SPACE)
        if not ((yield from self._is_at_closing()) or (yield from self._is_at_next_call())):
            return _Outcome.UNFINISHED  # more arguments may have been coming
        output.arguments("}")
        return _Outcome.COMPLETE

    def _is_at_next_call(self) -> Parsing[bool]:
        return self._reader.is_next(self._words(self._format.around_call[0])[0])

    def _read_tagged_value(
        self, syntax: TaggedArguments, literal_types: frozenset[str]
    ) -> Parsing[bool]:
        """Emits a value as JSON, and returns whether it was closed. A sure string is streamed."""
        reader, emit, pieces = self._reader, self._output.arguments, list[str]()
        sink = pieces.append if literal_types else lambda text: emit(to_json(text)[1:-1])
        if not literal_types:
            emit('"')
        if syntax.before_value.endswith("\n"):
            yield from reader.take("\n")
        tag = syntax.after_value.strip()
        ending = yield from reader.copy_until(tag, sink)
        sink(ending.removesuffix(syntax.after_value.rstrip()).removesuffix(tag))  # its own newlines
        text = "".join(pieces)
        if not ending:
            emit(text)
        elif not literal_types:
            emit('"')
        else:
            may_be_text = "string" in literal_types or literal_types == ALL_BUT_STRING
            emit(value_as_json(text, literal_types, may_be_text))
        return bool(ending)
