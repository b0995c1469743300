"""The events that a choice's text is parsed into. No event's text is empty."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A piece of the model's reasoning."""

    text: str


@dataclass(frozen=True, slots=True)
class Content:
    """A piece of the answer's text."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCallStart:
    """The start of a tool call. Its arguments follow in later events."""

    index: int  # counts a choice's calls from 0
    name: str


@dataclass(frozen=True, slots=True)
class ToolCallArguments:
    """A piece of a tool call's JSON arguments, as the model wrote it."""

    index: int
    text: str


OutputEvent = Reasoning | Content | ToolCallStart | ToolCallArguments
