"""Lets a streaming parser be written as if it had the whole text.

A parser is a generator that reads with `yield from`. It is suspended whenever it needs more text
to decide what to do. So it cannot see how the text was split, and it reads nothing twice.
"""

import re
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]
Sink = Callable[[str], None]

SPACE = re.compile(r"[ \t\r\n]*")
NEWLINES = re.compile(r"\n*")


@dataclass(eq=False)
class Recording:
    """The text that a reader has consumed since some point."""

    start: int  # in the reader's current text
    earlier: list[str] = field(default_factory=list)


class TextReader:
    """A cursor over text that arrives in pieces.

    The `take` methods consume text and return it. The `copy` methods send it to a sink as it comes.
    """

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._is_complete = False
        self._recordings: list[Recording] = []

    def feed(self, text: str, *, is_last: bool) -> None:
        for recording in self._recordings:
            recording.earlier.append(self._text[recording.start : self._at])
            recording.start = 0
        self._text = self._text[self._at :] + text  # what is left is shorter than a tag
        self._at = 0
        self._is_complete = is_last

    def start_recording(self) -> Recording:
        self._recordings.append(Recording(self._at))
        return self._recordings[-1]

    def stop_recording(self, recording: Recording) -> str:
        """Returns all that was consumed since the recording started."""
        self._recordings.remove(recording)
        return "".join(recording.earlier) + self._text[recording.start : self._at]

    def peek(self) -> Parsing[str]:
        """Returns the next character, or "" at the end."""
        while self._at == len(self._text) and not self._is_complete:
            yield
        return self._text[self._at : self._at + 1]

    def is_next(self, literal: str) -> Parsing[bool]:
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self._is_complete or not literal.startswith(ahead):
                return False
            yield
        return True

    def take(self, literal: str) -> Parsing[str]:
        """Reads and returns `literal` if it comes next, and otherwise ""."""
        if not (yield from self.is_next(literal)):
            return ""
        self._at += len(literal)
        return literal

    def take_word(self, literal: str) -> Parsing[str]:
        """Skips white space, and then does what `take` does."""
        yield from self.take_run(SPACE)
        return (yield from self.take(literal))

    def take_any(self) -> Parsing[str]:
        return (yield from self.take((yield from self.peek())))

    def take_run(self, characters: re.Pattern[str]) -> Parsing[str]:
        pieces: list[str] = []
        yield from self.copy_run(characters, pieces.append)
        return "".join(pieces)

    def copy_run(self, characters: re.Pattern[str], sink: Sink) -> Parsing[None]:
        """Copies a run of `characters`, a pattern of the form `[...]*`, as it comes."""
        while (yield from self.peek()):
            run = characters.match(self._text, self._at)
            if not run or not run[0]:
                return
            self._at = run.end()
            sink(run[0])

    def copy_until(self, tag: str, sink: Sink) -> Parsing[str]:
        """Copies the text up to `tag`. Returns the tag and the newlines before it, or ""."""
        ending = yield from self.copy_before(tag, sink)
        yield from self.take(tag)
        return ending

    def copy_before(self, tag: str, sink: Sink) -> Parsing[str]:
        """Does what `copy_until` does, but leaves the tag to be read."""
        plain = re.compile(rf"[^\n{re.escape(tag[0])}]*")
        while (yield from self.peek()):
            newlines = yield from self.take_run(NEWLINES)
            if (yield from self.is_next(tag)):
                return newlines + tag
            sink(newlines + (yield from self.take_any()))
            yield from self.copy_run(plain, sink)
        return ""

    def copy_rest(self, sink: Sink) -> Parsing[None]:
        yield from self.copy_run(re.compile(r".*", re.DOTALL), sink)
