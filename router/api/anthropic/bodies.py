"""The bodies of /v1/messages and /v1/messages/count_tokens."""

import uuid
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

from pydantic import Field

from baton.core.errors import RequestError
from router.api.anthropic.blocks import Blocks, TextBlock
from router.api.anthropic.conversation import BILLING_PREFIX, MessageParam, ToolParam, to_messages
from router.api.body import Body, JsonObject, LocalBody, QueuedBody, Schema
from router.api.fields import Priority, ReasoningBudget, SamplingFields, StopStrings
from router.api.json_encoding import encode
from router.api.limits import MAX_MESSAGES, MAX_TOOLS
from router.inputs.conversation import MAX_CHEAP_CHARACTERS, Conversation
from router.inputs.processor import InputProcessor
from router.inputs.request import (
    Constraint,
    ConstraintKind,
    GenerationRequest,
    InputRequest,
    NamedToolChoice,
    OutputOptions,
    ToolChoice,
)

MAX_CONTEXT_EDITS = 64


class ThinkingConfig(Schema):
    """Whether the model should think, for how long, and whether the client sees it."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: ReasoningBudget | None = None
    display: str | None = Field(default=None, max_length=MAX_CHEAP_CHARACTERS)


class ToolChoiceParam(Schema):
    """Whether the model may or must call a tool."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def to_tool_choice(self) -> ToolChoice:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            field = "tool_choice.name"
            raise RequestError(f"{field} is required with the type 'tool'", param=field)
        return NamedToolChoice(self.name)


class JsonOutputFormat(Schema):
    """A JSON schema that the answer must fit."""

    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")


class OutputConfig(Schema):
    """The format of the answer, and the effort to put into it."""

    effort: str | None = Field(default=None, max_length=MAX_CHEAP_CHARACTERS)
    format: JsonOutputFormat | None = None


class ContextEdit(Schema):
    """Allows the server to clear old thinking or results. Baton clears nothing, and says so."""

    type: str = Field(pattern="^clear_")


class ContextManagement(Schema):
    """What the server may remove from a long conversation."""

    edits: list[ContextEdit] = Field(
        default_factory=list, max_length=MAX_CONTEXT_EDITS, fail_fast=True
    )


class PromptBody(Body):
    """The fields of both routes: those that make up the prompt."""

    unsupported: ClassVar[Mapping[str, object]] = {
        "container": None,
        "mcp_servers": [],
        "compaction": None,
        "thread": None,
        "resumption": None,
        "chat_template_kwargs": {},
        "truncate_prompt_tokens": None,
    }

    system: Blocks[TextBlock] = Field(default_factory=list)
    messages: list[MessageParam] = Field(max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[ToolParam] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    thinking: ThinkingConfig = ThinkingConfig(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: JsonOutputFormat | None = None  # the beta name of `output_config.format`
    context_management: ContextManagement | None = None

    def _model_name(self) -> str | None:
        """Claude Code asks for several of Anthropic's models. Each name means the served one."""
        return None if self.model and self.model.startswith("claude-") else self.model

    def _conversation(self) -> Conversation:
        if not self.messages:
            raise RequestError("messages: at least one is required", param="messages")
        messages = to_messages(self.system, self.messages)
        last, thinks = messages[-1], self.thinking.type != "disabled"
        if last.role == "assistant" and not (last.text or last.tool_calls or last.reasoning):
            messages.pop()  # there is nothing to continue
        return Conversation(
            messages,
            [tool.to_tool() for tool in self.tools],
            continue_final_message=bool(messages) and messages[-1].role == "assistant",
            reasoning_effort=self.output_config.effort,
            template_kwargs={"enable_thinking": thinks, "thinking": thinks},  # templates use both
        )

    def _constraint(self) -> Constraint | None:
        field = "output_format" if self.output_format else "output_config.format"
        if self.output_format and self.output_config.format:
            raise RequestError(f"give only one of {field} and output_config.format", param=field)
        if output_format := self.output_format or self.output_config.format:
            return Constraint(ConstraintKind.JSON_SCHEMA, output_format.definition, field)
        return None


class MessagesBody(PromptBody, QueuedBody, SamplingFields):
    """A request for the assistant's next message."""

    max_tokens: int = Field(ge=0, lt=1 << 63)
    stream: bool = False
    stop_sequences: StopStrings = Field(default_factory=list)
    tool_choice: ToolChoiceParam = ToolChoiceParam()
    priority: Priority = 0

    @property
    def has_billing_line(self) -> bool:
        """Whether Claude Code wrote the body, even if a gateway has replaced its headers."""
        return any(block.text.startswith(BILLING_PREFIX) for block in self.system)

    def to_request(self) -> GenerationRequest:
        """Leaves out `max_tokens` and `budget_tokens`, which `apply_token_limits` sets later."""
        return GenerationRequest(
            id=f"msg_{uuid.uuid4().hex}",
            model=self._model_name(),
            conversation=self._conversation(),
            cache_salt=self.cache_salt,
            priority=self.priority,
            sampling=self._sampling_with(stop=self.stop_sequences),
            output=OutputOptions(stream=self.stream),
            constraint=self._constraint(),
            tool_choice=self.tool_choice.to_tool_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
        )

    def response_fields(self) -> JsonObject:
        return super().response_fields() | {
            "system": BILLING_PREFIX if self.has_billing_line else None,
            "messages": [],
            "stop_sequences": self.stop_sequences,
            "thinking": self.thinking.model_dump(),
            "tool_choice": self.tool_choice.model_dump(include={"disable_parallel_tool_use"}),
            "context_management": {} if self.context_management else None,
        }


class CountTokensBody(PromptBody, LocalBody):
    """A request for the number of tokens in a prompt."""

    def to_request(self) -> InputRequest:
        return InputRequest(
            model=self._model_name(),
            conversation=self._conversation(),
            cache_salt=self.cache_salt,
            constraint=self._constraint(),
        )

    def respond(
        self, processor: InputProcessor, max_model_len: int, downloads: Sequence[bytes] = ()
    ) -> bytes:
        tokens = processor.tokenize(self.to_request(), max_model_len, downloads)
        return encode({"input_tokens": len(tokens)})
