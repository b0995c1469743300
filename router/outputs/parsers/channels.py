"""Describes as data a format in which an answer is a series of messages, as gpt-oss's Harmony.

A message is a header and a body. The header names a channel, which says whether the body is
reasoning or is for the user. If it also names a recipient, the body is the arguments of a call.
The parser (`channel_parser`) and the grammar (`router.inputs.channel_grammar`) follow from this.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from router.outputs.parsers.reasoning import ReasoningFormat
from router.outputs.parsers.tool_calls import to_json

HEADER_WORD_RUN = re.compile(r"[^\s<]*")  # the characters of a channel's or a recipient's name


@dataclass(frozen=True)
class ChannelFormat:
    """The tags and the names of a model's messages."""

    has_tagged_arguments: ClassVar[bool] = False

    start_tag: str  # before the role
    channel_tag: str
    type_tag: str  # before the type of the body
    body_tag: str
    end_tag: str  # after a message that another follows
    answer_end_tag: str
    call_end_tag: str
    role: str
    reasoning_channel: str
    call_channel: str  # without a recipient, it has a preamble: text for the user before a call
    answer_channel: str
    recipient_mark: str  # it may stand before or after the channel
    namespace: str  # of the client's tools
    json_type: str
    reasoning_efforts: tuple[str, ...]
    schema_heading: str  # that introduces the schema of the answer, in the system message

    @property
    def end_tags(self) -> tuple[str, ...]:
        return self.end_tag, self.answer_end_tag, self.call_end_tag

    @property
    def header_tags(self) -> tuple[str, ...]:
        return self.start_tag, self.channel_tag, self.type_tag, self.body_tag

    @property
    def tags(self) -> tuple[str, ...]:
        return self.header_tags + self.end_tags

    @property
    def opening(self) -> str:
        """The start of each message. The prompt has that of the first."""
        return self.start_tag + self.role

    @property
    def reasoning(self) -> ReasoningFormat:
        """The tags around the first message, if that is reasoning."""
        return ReasoningFormat(self.header(self.reasoning_channel), self.end_tag)

    def header(self, channel: str) -> str:
        return self.channel_tag + channel + self.body_tag

    def write(self, calls: Iterable[tuple[str, object]]) -> str:
        """Returns the text of calls, which are pairs of a name and arguments."""
        messages = (self._call_header(name) + to_json(arguments) for name, arguments in calls)
        return (self.end_tag + self.opening).join(messages)

    def example(self) -> str:
        """Returns a call with placeholders, which shows a model the format."""
        return self._call_header("NAME") + "<a JSON object>"

    def _call_header(self, name: str) -> str:
        recipient = self.recipient_mark + self.namespace + name
        return self.header(f"{self.call_channel} {recipient} {self.type_tag}{self.json_type}")
