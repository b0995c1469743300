"""Collects what a parser reads."""

from collections.abc import Callable
from functools import partial

from router.outputs.events import Content, OutputEvent, Reasoning, ToolCallArguments, ToolCallStart


class EventBuffer:
    """Collects parsed text as events, and joins adjacent pieces of the same kind."""

    def __init__(self) -> None:
        self.calls = 0
        self._events: list[OutputEvent] = []
        self._pieces: list[str] = []
        self._kind: Callable[[str], OutputEvent] = Content
        self._arguments = partial(ToolCallArguments, 0)

    def reasoning(self, text: str) -> None:
        self._add(Reasoning, text)

    def content(self, text: str) -> None:
        self._add(Content, text)

    def start_call(self, name: str) -> None:
        self._join()
        self._events.append(ToolCallStart(self.calls, name))
        self._arguments = partial(ToolCallArguments, self.calls)
        self.calls += 1

    def arguments(self, text: str) -> None:
        self._add(self._arguments, text)

    def add_calls(self, other: "EventBuffer") -> None:
        """Moves the calls of `other` here."""
        for event in other.drain():
            if isinstance(event, ToolCallStart):
                self.start_call(event.name)
            elif isinstance(event, ToolCallArguments):
                self.arguments(event.text)

    def drain(self) -> list[OutputEvent]:
        self._join()
        events, self._events = self._events, []
        return events

    def _add(self, kind: Callable[[str], OutputEvent], text: str) -> None:
        if kind is not self._kind:
            self._join()
            self._kind = kind
        self._pieces.append(text)

    def _join(self) -> None:
        if text := "".join(self._pieces):
            self._events.append(self._kind(text))
        self._pieces.clear()
