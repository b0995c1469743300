"""What a parser gives. No delta's text is empty."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCallStart:
    index: int  # counts a choice's calls from 0
    name: str


@dataclass(frozen=True, slots=True)
class ToolCallArguments:
    """A piece of a call's JSON, as the model wrote it."""

    index: int
    text: str


OutputEvent = Reasoning | Content | ToolCallStart | ToolCallArguments
