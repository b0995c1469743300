"""Parses one choice's text: first its reasoning, then the tool calls in its answer."""

from router.outputs.events import OutputEvent
from router.outputs.parsers.call_parser import CallOptions, CallParser
from router.outputs.parsers.event_buffer import EventBuffer
from router.outputs.parsers.reader import NEWLINES, SPACE, Parsing, Sink, TextReader
from router.outputs.parsers.reasoning import ReasoningFormat, ReasoningState
from router.outputs.parsers.tool_calls import ToolFormat


class _Stage:
    """A parser of one part of the text, which the stage before it fills."""

    def __init__(self) -> None:
        self.reader = TextReader()
        self.pieces: list[str] = []
        self.parsing: Parsing[None] | None = None

    def advance(self, *, is_last: bool) -> None:
        if self.parsing and (self.pieces or is_last):
            self.reader.feed("".join(self.pieces), is_last=is_last)
            self.pieces.clear()
            next(self.parsing, None)


class OutputParser:
    """Turns a choice's text into `OutputEvent`s, incrementally.

    Once adjacent events are joined, the result does not depend on how the text was split. Only
    tags, a call's framing and the white space next to them are dropped. `initial_state` comes
    from `ReasoningFormat.state_after`.
    """

    def __init__(
        self,
        reasoning: ReasoningFormat | None = None,
        initial_state: ReasoningState = ReasoningState.MAY_OPEN,
        tools: ToolFormat | None = None,
        options: CallOptions | None = None,
    ) -> None:
        # True from the push that completes the start tag until the one that completes the end tag.
        self.is_reasoning = reasoning is not None and initial_state is ReasoningState.OPEN
        self.is_finished = False  # nothing is held back, and all further text is content
        self._tools, self._options = tools, options or CallOptions()
        self._output = EventBuffer()
        self._text, self._answer = TextReader(), _Stage()
        self._write_answer: Sink = self._output.content
        if tools:
            calls = CallParser(tools, self._options, self._answer.reader, self._output)
            self._answer.parsing = calls.read_answer()
            self._write_answer = self._answer.pieces.append
        self._reading_text = self._read_text(reasoning, initial_state)

    @property
    def has_calls(self) -> bool:
        return self._output.calls > 0

    def push(self, text: str) -> list[OutputEvent]:
        """Returns the new events. Text that may be a tag or the start of a call is held back."""
        return self._advance(text, is_last=False)

    def flush(self, *, is_cut_off: bool = False) -> list[OutputEvent]:
        """Ends the text, and returns the events for what was held back.

        It has no use for `is_cut_off`, since the missing closing tags show that.
        """
        return self._advance("", is_last=True)

    def _advance(self, text: str, *, is_last: bool) -> list[OutputEvent]:
        self._text.feed(text, is_last=is_last)
        next(self._reading_text, None)
        self._answer.advance(is_last=is_last)
        return self._output.drain()

    def _read_text(self, reasoning: ReasoningFormat | None, state: ReasoningState) -> Parsing[None]:
        if reasoning:
            if state is not ReasoningState.OFF:
                yield from self._read_reasoning(reasoning)
            yield from reasoning.read_answer_tags(self._text, self._write_answer)
        self.is_finished = not self._tools
        yield from self._text.copy_rest(self._write_answer)

    def _read_reasoning(self, tags: ReasoningFormat) -> Parsing[None]:
        """Reads thoughts until the answer starts. Models repeat both tags, and omit the first."""
        text = self._text
        space = yield from text.take_run(SPACE)
        while True:
            if (yield from text.take(tags.start)):
                self.is_reasoning = True
            elif (yield from text.take(tags.end)):
                self.is_reasoning = False
            elif self.is_reasoning:
                self._output.reasoning(space.lstrip("\n"))
                if not (yield from self._read_thought(tags.end)):
                    return
                self.is_reasoning = False
            else:
                self._write_answer(space)
                return
            space = ""
            yield from text.take_run(NEWLINES)

    def _read_thought(self, end_tag: str) -> Parsing[bool]:
        """Reads reasoning up to its end tag, and returns whether that came."""
        if not (self._tools and self._tools.trigger):
            return bool((yield from self._text.copy_until(end_tag, self._output.reasoning)))
        thought = _Stage()
        thought.parsing = self._find_final_calls(thought.reader, self._tools)

        def write(text: str) -> None:
            thought.pieces.append(text)
            thought.advance(is_last=False)

        is_closed = bool((yield from self._text.copy_until(end_tag, write)))
        self.is_reasoning = not is_closed
        thought.advance(is_last=True)
        return is_closed

    def _find_final_calls(self, reader: TextReader, tools: ToolFormat) -> Parsing[None]:
        """Copies reasoning, except for complete calls at the end of one that was never closed."""
        output = self._output
        while lead := (yield from reader.copy_before(tools.trigger, output.reasoning)):
            recording, held = reader.start_recording(), EventBuffer()
            are_complete = yield from CallParser(tools, self._options, reader, held).read_calls("")
            text = lead.removesuffix(tools.trigger) + reader.stop_recording(recording)
            if are_complete and not (yield from reader.peek()) and self.is_reasoning:
                output.add_calls(held)
            else:
                output.reasoning(text)
