"""Thinking between two tags, ahead of the answer, as Qwen3 and DeepSeek-R1 write it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from router.outputs.parsers.reader import Parsing, Sink, TextReader


class ReasoningState(Enum):
    """Where the prompt leaves the model."""

    OPEN = auto()  # thinking, until the end tag
    MAY_OPEN = auto()  # thinking only if the start tag comes first, white space aside
    OFF = auto()


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    read_answer: Callable[[TextReader, Sink], Parsing[None]] = TextReader.pass_rest
    answer_tags: tuple[str, ...] = ()

    @property
    def tags(self) -> tuple[str, ...]:
        """What the parser must see, even where the tokenizer calls it a special token."""
        return (self.start, self.end, *self.answer_tags)

    def opening_after(self, prompt: str, continued: str = "") -> ReasoningState:
        """Only the rendered prompt's end counts, since a user's message can hold tags too.

        `continued` is the assistant's unfinished message, if the prompt ends with one.
        """
        if continued.strip():
            is_open = continued.rfind(self.start) > continued.rfind(self.end)
            return ReasoningState.OPEN if is_open else ReasoningState.OFF
        prompt = prompt.rstrip()
        if prompt.endswith(self.start):
            return ReasoningState.OPEN
        return ReasoningState.OFF if prompt.endswith(self.end) else ReasoningState.MAY_OPEN


THINK_TAGS = ReasoningFormat("<think>", "</think>")
