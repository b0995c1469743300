"""Reasoning between two tags, before the answer, as Qwen3 and DeepSeek-R1 write it."""

from dataclasses import dataclass
from enum import Enum, auto

from router.outputs.parsers.reader import NEWLINES, Parsing, Sink, TextReader


class ReasoningState(Enum):
    """Whether the model is inside its reasoning at the end of the prompt."""

    OPEN = auto()  # it is reasoning, until the end tag
    MAY_OPEN = auto()  # it reasons only if it begins with the start tag, after any white space
    OFF = auto()  # all that follows is the answer


@dataclass(frozen=True)
class ReasoningFormat:
    """A model's tags around its reasoning, and any that it may put around the answer."""

    start: str
    end: str
    answer_tags: tuple[str, ...] = ()
    tokens: tuple[str, ...] = ()  # that are only a part of a tag

    @property
    def tags(self) -> tuple[str, ...]:
        """The tags that the parser must see, even if they are special tokens."""
        return (self.start, self.end, *self.answer_tags, *self.tokens)

    def state_after(self, prompt: str, continued: str = "") -> ReasoningState:
        """Returns the state at the end of a prompt.

        Only the prompt's end is examined, since a user's message can hold tags too.
        `continued` is the assistant's unfinished message, if the prompt ends with one.
        """
        if continued.strip():
            is_open = continued.rfind(self.start) > continued.rfind(self.end)
            return ReasoningState.OPEN if is_open else ReasoningState.OFF
        prompt = prompt.rstrip()
        if prompt.endswith(self.start):
            return ReasoningState.OPEN
        return ReasoningState.OFF if prompt.endswith(self.end) else ReasoningState.MAY_OPEN

    def read_answer_tags(self, reader: TextReader, sink: Sink) -> Parsing[None]:
        """Copies the part of the answer that is in `answer_tags`, if it starts with them."""
        if not self.answer_tags:
            return
        opening, closing = self.answer_tags
        newlines = yield from reader.take_run(NEWLINES)
        if (yield from reader.take(opening)):
            yield from reader.take_run(NEWLINES)
            yield from reader.copy_until(closing, sink)
            newlines = yield from reader.take_run(NEWLINES)
            if not (yield from reader.peek()):
                return
        sink(newlines)
