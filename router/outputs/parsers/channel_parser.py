"""Parses an answer in a `ChannelFormat`, as its text arrives."""

import re
from dataclasses import dataclass

from router.outputs.events import OutputEvent
from router.outputs.parsers.channels import HEADER_WORD_RUN, ChannelFormat
from router.outputs.parsers.event_buffer import EventBuffer
from router.outputs.parsers.reader import SPACE, Parsing, Sink, TextReader
from router.outputs.parsers.reasoning import ReasoningState
from router.outputs.parsers.values import as_arguments, copy_object

_MAX_STRAY_CHARACTERS = 64  # in a header; with more, the model has left out the body's tag


@dataclass
class _Header:
    """What was read of a message's header."""

    channel: str = ""
    recipient: str = ""
    stray_text: str = ""  # that starts the body, if the header has no tag for that


class _Paragraphs:
    """Writes the bodies of several messages to one sink, with a line break between them."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._has_text = False
        self._separator = ""

    def start_message(self) -> None:
        self._separator = "\n" if self._has_text else ""

    def write(self, text: str) -> None:
        if text:
            self._sink(self._separator + text)
            self._has_text, self._separator = True, ""


class ChannelParser:
    """Turns a choice's messages into `OutputEvent`s, incrementally.

    Once adjacent events are joined, the result does not depend on how the text was split. Headers
    and tags are dropped. Reasoning and calls are content, unless it is asked to parse them.
    """

    is_finished = False

    def __init__(
        self,
        channels: ChannelFormat,
        initial_state: ReasoningState = ReasoningState.MAY_OPEN,
        *,
        parses_reasoning: bool = True,
        parses_calls: bool = True,
    ) -> None:
        # True from the push that completes a header of reasoning until the one that ends its body.
        self.is_reasoning = parses_reasoning and initial_state is ReasoningState.OPEN
        self._format = channels
        self._parses_reasoning, self._parses_calls = parses_reasoning, parses_calls
        self._reader, self._output = TextReader(), EventBuffer()
        self._reasoning = _Paragraphs(self._output.reasoning)
        self._content = _Paragraphs(self._output.content)
        self._plain_run = re.compile(f"[^{re.escape(''.join(tag[0] for tag in channels.tags))}]*")
        self._is_cut_off = False
        self._reading = self._read_messages(initial_state)

    def push(self, text: str) -> list[OutputEvent]:
        """Returns the new events. A header, and text that may be a tag, is held back."""
        return self._advance(text, is_last=False)

    def flush(self, *, is_cut_off: bool = False) -> list[OutputEvent]:
        """Ends the text, and returns the events for what was held back."""
        self._is_cut_off = is_cut_off
        return self._advance("", is_last=True)

    def _advance(self, text: str, *, is_last: bool) -> list[OutputEvent]:
        self._reader.feed(text, is_last=is_last)
        next(self._reading, None)
        return self._output.drain()

    def _read_messages(self, state: ReasoningState) -> Parsing[None]:
        if state is not ReasoningState.MAY_OPEN:  # the prompt ends inside a body
            yield from self._read_text(self.is_reasoning)
        while (yield from self._reader.peek()):
            header = yield from self._read_header()
            name = header.recipient.removeprefix(self._format.namespace)
            is_call = name and name.isprintable() and header.recipient != self._format.role
            if is_call and self._parses_calls:
                yield from self._read_call(name, header.stray_text)
            else:
                is_reasoning = header.channel.startswith(self._format.reasoning_channel)
                yield from self._read_text(
                    is_reasoning and self._parses_reasoning, header.stray_text
                )

    def _read_header(self) -> Parsing[_Header]:
        """Takes the parts in any order. Models repeat some, leave some out, and add other words."""
        reader, tags, header = self._reader, self._format, _Header()
        has_begun = False
        while len(header.stray_text) <= _MAX_STRAY_CHARACTERS:
            space = yield from reader.take_run(SPACE)
            if (yield from reader.take(tags.body_tag)):
                return _Header(header.channel, header.recipient)
            if (yield from reader.take(tags.channel_tag)):
                channel = yield from reader.take_run(HEADER_WORD_RUN)
                header.channel = header.channel or channel
            elif (yield from reader.take(tags.recipient_mark)):
                recipient = yield from reader.take_run(HEADER_WORD_RUN)
                header.recipient = header.recipient or recipient
            elif (yield from reader.take(tags.start_tag)):
                yield from reader.take(tags.role)
            elif (yield from reader.take(tags.type_tag)):
                yield from reader.take(tags.json_type)
            elif not has_begun:
                return _Header(stray_text=space)
            elif not (yield from reader.peek()):
                return _Header() if self._is_cut_off else header
            elif (yield from self._next_tag(tags.end_tags)):
                break
            else:
                character = yield from reader.take_any()
                header.stray_text += (space if header.stray_text else "") + character
            has_begun = True
        return header

    def _read_text(self, is_reasoning: bool, start: str = "") -> Parsing[None]:
        self.is_reasoning = is_reasoning
        paragraphs = self._reasoning if is_reasoning else self._content
        paragraphs.start_message()
        paragraphs.write(start)
        if (yield from self._copy_body(paragraphs.write)):
            self.is_reasoning = False

    def _read_call(self, name: str, start: str) -> Parsing[None]:
        """An object is streamed. Any other body is passed on whole, such as code for `python`."""
        reader, output = self._reader, self._output
        if not start and (yield from reader.take_word("{")):
            output.start_call(name)
            if (yield from copy_object(reader, output.arguments)):
                yield from reader.take_run(SPACE)
                yield from self._read_text(is_reasoning=False)
            else:
                yield from self._copy_body(output.arguments)
            return
        pieces = [start]
        has_ended = (yield from self._copy_body(pieces.append)) or not self._is_cut_off
        if (body := "".join(pieces)) or has_ended:
            output.start_call(name)
            output.arguments(as_arguments(body))

    def _copy_body(self, sink: Sink) -> Parsing[bool]:
        """Copies a body without stray tags, and returns whether an end tag came.

        Only an end tag ends it, since that is where nodes start to apply a grammar.
        """
        reader, tags = self._reader, self._format
        while (yield from reader.peek()):
            if tag := (yield from self._next_tag(tags.tags)):
                yield from reader.take(tag)
                if tag in tags.end_tags:
                    return True
            else:
                sink((yield from reader.take_any()))
                yield from reader.copy_run(self._plain_run, sink)
        return False

    def _next_tag(self, tags: tuple[str, ...]) -> Parsing[str]:
        for tag in tags:
            if (yield from self._reader.is_next(tag)):
                return tag
        return ""
