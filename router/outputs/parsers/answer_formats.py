"""How a model lays out its whole answer: as a thought and then text with calls, or in channels."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from router.outputs.events import OutputEvent
from router.outputs.parsers.call_parser import CallOptions
from router.outputs.parsers.channel_parser import ChannelParser
from router.outputs.parsers.channels import ChannelFormat
from router.outputs.parsers.formats import DEFAULT_TOOL_FORMAT
from router.outputs.parsers.parser import OutputParser
from router.outputs.parsers.reasoning import ReasoningFormat, ReasoningState
from router.outputs.parsers.tool_calls import ToolFormat


class AnswerParser(Protocol):
    """Turns one choice's text into events, incrementally."""

    is_reasoning: bool
    is_finished: bool  # nothing is held back, and all further text is content

    def push(self, text: str) -> list[OutputEvent]: ...

    def flush(self, *, is_cut_off: bool = False) -> list[OutputEvent]: ...


class CallSyntax(Protocol):
    """Writes calls as a model does."""

    @property
    def has_tagged_arguments(self) -> bool: ...

    def write(self, calls: Iterable[tuple[str, object]]) -> str: ...

    def example(self) -> str: ...


class PreambleForm(NamedTuple):
    """How a model writes text before a call."""

    around: tuple[str, str]
    call_start: str  # the text comes just before this


class PromptNeeds(NamedTuple):
    """What a model was trained to see in a prompt, and its template does not ensure."""

    preamble: PreambleForm | None = None
    reasoning_efforts: tuple[str, ...] = ()  # the only levels that it knows
    schema_heading: str = ""  # in the system message, before the schema of the answer


class AnswerFormat(ABC):
    """All that the router knows about the form of a model's answers in a chat.

    A `state` is what `state_after` returned. With `calls` of None, no calls are parsed.
    """

    @property
    @abstractmethod
    def reasoning(self) -> ReasoningFormat | None:
        """The tags by which nodes find the reasoning. None if that is not parsed."""

    @property
    @abstractmethod
    def calls(self) -> CallSyntax: ...

    @property
    @abstractmethod
    def stop_tags(self) -> tuple[str, ...]:
        """The tokens that end an answer, even if the checkpoint does not list them."""

    @property
    @abstractmethod
    def prompt_needs(self) -> PromptNeeds: ...

    @abstractmethod
    def state_after(self, prompt: str, continued: str) -> ReasoningState:
        """`continued` is the assistant's unfinished message, if the prompt ends with one."""

    @abstractmethod
    def tags(self, state: ReasoningState, calls: CallOptions | None) -> tuple[str, ...]:
        """Returns the tags that the parser must see, even if they are special tokens."""

    @abstractmethod
    def parser(self, state: ReasoningState, calls: CallOptions | None) -> AnswerParser | None:
        """Returns None if all of the text is content."""

    @property
    def second_thought(self) -> tuple[str, str] | None:
        """The text before a second thought, and the word that makes it one."""
        return None


@dataclass(frozen=True)
class TaggedAnswer(AnswerFormat):
    """At most one thought between tags, and then text in which tags mark the calls."""

    reasoning_format: ReasoningFormat | None = None
    tool_format: ToolFormat = DEFAULT_TOOL_FORMAT

    @property
    def reasoning(self) -> ReasoningFormat | None:
        return self.reasoning_format

    @property
    def calls(self) -> CallSyntax:
        return self.tool_format

    @property
    def stop_tags(self) -> tuple[str, ...]:
        return self.tool_format.stop_tags

    @property
    def prompt_needs(self) -> PromptNeeds:
        tools = self.tool_format
        return PromptNeeds(PreambleForm(("", ""), tools.trigger) if tools.moves_text else None)

    def state_after(self, prompt: str, continued: str) -> ReasoningState:
        if not self.reasoning:
            return ReasoningState.OFF
        return self.reasoning.state_after(prompt, continued)

    def tags(self, state: ReasoningState, calls: CallOptions | None) -> tuple[str, ...]:
        if not self._needs_parser(state, calls):
            return ()
        reasoning_tags = self.reasoning.tags if self.reasoning else ()
        return reasoning_tags + (self.tool_format.tags if calls else ())

    def parser(self, state: ReasoningState, calls: CallOptions | None) -> AnswerParser | None:
        if not self._needs_parser(state, calls):
            return None
        return OutputParser(self.reasoning, state, self.tool_format if calls else None, calls)

    def _needs_parser(self, state: ReasoningState, calls: CallOptions | None) -> bool:
        reasoning, may_reason = self.reasoning, state is not ReasoningState.OFF
        return bool(calls or (reasoning and (may_reason or reasoning.answer_tags)))


@dataclass(frozen=True)
class ChannelAnswer(AnswerFormat):
    """A series of messages, whose headers tell reasoning, text and calls apart.

    `MAY_OPEN` is the state before a header. The other two are inside a body.
    """

    channels: ChannelFormat
    parses_reasoning: bool = True

    @property
    def reasoning(self) -> ReasoningFormat | None:
        return self.channels.reasoning if self.parses_reasoning else None

    @property
    def calls(self) -> CallSyntax:
        return self.channels

    @property
    def stop_tags(self) -> tuple[str, ...]:
        return self.channels.answer_end_tag, self.channels.call_end_tag

    @property
    def prompt_needs(self) -> PromptNeeds:
        channels = self.channels
        around = channels.opening + channels.header(channels.call_channel), channels.end_tag
        preamble = PreambleForm(around, channels.opening)
        return PromptNeeds(preamble, channels.reasoning_efforts, channels.schema_heading)

    def state_after(self, prompt: str, continued: str) -> ReasoningState:
        if prompt.endswith(self.channels.reasoning.start):
            return ReasoningState.OPEN
        is_in_body = continued.strip() or prompt.rstrip().endswith(self.channels.body_tag)
        return ReasoningState.OFF if is_in_body else ReasoningState.MAY_OPEN

    def tags(self, state: ReasoningState, calls: CallOptions | None) -> tuple[str, ...]:
        return self.channels.tags

    def parser(self, state: ReasoningState, calls: CallOptions | None) -> AnswerParser:
        return ChannelParser(
            self.channels, state, parses_reasoning=self.parses_reasoning, parses_calls=bool(calls)
        )

    @property
    def second_thought(self) -> tuple[str, str]:
        return self.channels.opening + self.channels.channel_tag, self.channels.reasoning_channel
