"""Parses one choice's text: first its reasoning, then the tool calls in its answer."""

from router.outputs.events import OutputEvent
from router.outputs.parsers.event_buffer import EventBuffer
from router.outputs.parsers.reader import NEWLINES, SPACE, Parsing, TextReader
from router.outputs.parsers.reasoning import ReasoningFormat, ReasoningState
from router.outputs.parsers.tool_calls import ToolFormat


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
    ) -> None:
        # True from the push that completes the start tag until the one that completes the end tag.
        self.is_reasoning = reasoning is not None and initial_state is ReasoningState.OPEN
        self._output = EventBuffer()
        self._text, self._answer = TextReader(), TextReader()
        self._answer_pieces: list[str] = []
        self._reading_text = (
            self._read_reasoning(reasoning, initial_state)
            if reasoning
            else self._text.copy_rest(self._answer_pieces.append)
        )
        self._reading_answer = (
            tools.read(self._answer, self._output)
            if tools
            else self._answer.copy_rest(self._output.content)
        )

    @property
    def has_calls(self) -> bool:
        return self._output.calls > 0

    def push(self, text: str) -> list[OutputEvent]:
        """Returns the new events. Text that may be a tag or the start of a call is held back."""
        return self._advance(text, is_last=False)

    def flush(self) -> list[OutputEvent]:
        """Ends the text, and returns the events for what was held back."""
        return self._advance("", is_last=True)

    def _advance(self, text: str, *, is_last: bool) -> list[OutputEvent]:
        self._text.feed(text, is_last=is_last)
        next(self._reading_text, None)
        self._answer.feed("".join(self._answer_pieces), is_last=is_last)
        self._answer_pieces.clear()
        next(self._reading_answer, None)
        return self._output.drain()

    def _read_reasoning(
        self, reasoning: ReasoningFormat, initial_state: ReasoningState
    ) -> Parsing[None]:
        text, answer = self._text, self._answer_pieces.append
        if initial_state is not ReasoningState.OFF:
            space = yield from text.take_run(SPACE)
            if (yield from text.take(reasoning.start)):  # some models repeat the prompt's tag
                self.is_reasoning = True
                yield from text.take_run(NEWLINES)
            elif self.is_reasoning:
                self._output.reasoning(space.lstrip("\n"))
            else:
                answer(space)
        if self.is_reasoning and (
            yield from text.copy_until(reasoning.end, self._output.reasoning)
        ):
            self.is_reasoning = False
            yield from text.take_run(NEWLINES)
        yield from reasoning.read_answer(text, answer)
