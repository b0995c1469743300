"""Thinking between two tags, ahead of the answer, as Qwen3 and DeepSeek-R1 write it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from router.parsers.reader import Parsing, Reader, Sink


class Opening(Enum):
    """Where the prompt leaves the model."""

    OPEN = auto()  # thinking, until the end tag
    MAY_OPEN = auto()  # thinking only if the start tag comes first, white space aside
    OFF = auto()


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    read_answer: Callable[[Reader, Sink], Parsing[None]] = Reader.pass_rest
    answer_tags: tuple[str, ...] = ()

    @property
    def tags(self) -> tuple[str, ...]:
        """What the parser must see, even where the tokenizer calls it a special token."""
        return (self.start, self.end, *self.answer_tags)

    def opening_after(self, prompt: str, continued: str = "") -> Opening:
        """Only the rendered prompt's end counts, since a user's message can hold tags too.

        `continued` is the assistant's unfinished message, if the prompt ends with one.
        """
        if continued.strip():
            is_open = continued.rfind(self.start) > continued.rfind(self.end)
            return Opening.OPEN if is_open else Opening.OFF
        prompt = prompt.rstrip()
        if prompt.endswith(self.start):
            return Opening.OPEN
        return Opening.OFF if prompt.endswith(self.end) else Opening.MAY_OPEN


THINK_TAGS = ReasoningFormat("<think>", "</think>")
