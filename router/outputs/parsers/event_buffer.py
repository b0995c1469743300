"""Gathers what a format reads into as few deltas as it can."""

from collections.abc import Callable
from functools import partial

from router.outputs.events import Content, OutputEvent, Reasoning, ToolCallArguments, ToolCallStart


class EventBuffer:
    def __init__(self) -> None:
        self.calls = 0
        self._deltas: list[OutputEvent] = []
        self._pieces: list[str] = []
        self._kind: Callable[[str], OutputEvent] = Content
        self._arguments = partial(ToolCallArguments, 0)

    def reasoning(self, text: str) -> None:
        self._add(Reasoning, text)

    def content(self, text: str) -> None:
        self._add(Content, text)

    def start_call(self, name: str) -> None:
        self._join()
        self._deltas.append(ToolCallStart(self.calls, name))
        self._arguments = partial(ToolCallArguments, self.calls)
        self.calls += 1

    def arguments(self, text: str) -> None:
        self._add(self._arguments, text)

    def drain(self) -> list[OutputEvent]:
        self._join()
        deltas, self._deltas = self._deltas, []
        return deltas

    def _add(self, kind: Callable[[str], OutputEvent], text: str) -> None:
        if kind is not self._kind:
            self._join()
            self._kind = kind
        self._pieces.append(text)

    def _join(self) -> None:
        if text := "".join(self._pieces):
            self._deltas.append(self._kind(text))
        self._pieces.clear()
