"""Parses one choice: first its thinking, then the calls in its answer."""

from router.outputs.events import OutputEvent
from router.outputs.parsers.event_buffer import EventBuffer
from router.outputs.parsers.reader import NEWLINES, SPACE, Parsing, TextReader
from router.outputs.parsers.reasoning import ReasoningFormat, ReasoningState
from router.outputs.parsers.tool_calls import ToolFormat


class OutputParser:
    """Joined, the deltas are the same however the text is cut.

    Only tags, a call's framing and the white space next to them are dropped. With neither format,
    all text is content. `opening` comes from `reasoning.opening_after(prompt)`.
    """

    def __init__(
        self,
        reasoning: ReasoningFormat | None = None,
        opening: ReasoningState = ReasoningState.MAY_OPEN,
        tools: ToolFormat | None = None,
    ) -> None:
        self.is_thinking = reasoning is not None and opening is ReasoningState.OPEN
        """True from the push that completes the start tag until one completes the end tag."""

        self._output = EventBuffer()
        self._text, self._answer = TextReader(), TextReader()
        self._answer_pieces: list[str] = []
        self._reading_text = (
            self._read(reasoning, opening)
            if reasoning
            else self._text.pass_rest(self._answer_pieces.append)
        )
        self._reading_answer = (
            tools.read(self._answer, self._output)
            if tools
            else self._answer.pass_rest(self._output.content)
        )

    @property
    def has_calls(self) -> bool:
        return self._output.calls > 0

    def push(self, text: str) -> list[OutputEvent]:
        """Holds back what may yet turn out to be a tag or the start of a call."""
        return self._advance(text, is_last=False)

    def flush(self) -> list[OutputEvent]:
        """Ends the text, and gives up what was held back."""
        return self._advance("", is_last=True)

    def _advance(self, text: str, *, is_last: bool) -> list[OutputEvent]:
        self._text.feed(text, is_last=is_last)
        next(self._reading_text, None)
        self._answer.feed("".join(self._answer_pieces), is_last=is_last)
        self._answer_pieces.clear()
        next(self._reading_answer, None)
        return self._output.drain()

    def _read(self, reasoning: ReasoningFormat, opening: ReasoningState) -> Parsing[None]:
        text, answer = self._text, self._answer_pieces.append
        if opening is not ReasoningState.OFF:
            space = yield from text.take_run(SPACE)
            if (yield from text.take(reasoning.start)):  # some models repeat the prompt's
                self.is_thinking = True
                yield from text.take_run(NEWLINES)
            elif self.is_thinking:
                self._output.reasoning(space.lstrip("\n"))
            else:
                answer(space)
        if self.is_thinking and (yield from text.pass_until(reasoning.end, self._output.reasoning)):
            self.is_thinking = False
            yield from text.take_run(NEWLINES)
        yield from reasoning.read_answer(text, answer)
