"""The bodies of the two routes that generate text."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from baton.core.request import MAX_BIAS, MAX_CHOICES, REPETITION_PENALTIES
from router.api.body import JsonObject, ObjectOrText, Prompts, QueuedBody, Schema, TokenIds
from router.api.openai.schemas.conversation import Conversation, ToolChoice

MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024  # in each, and in each bad word
MAX_BAD_WORDS = 1024
MAX_NAMED_TOKENS = 4096  # in each field that lists some
MAX_TOP_LOGPROBS = 20

_Phrase = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
_Stops = Annotated[list[_Phrase], Field(max_length=MAX_STOP_STRINGS, fail_fast=True)]
_Bias = Annotated[float, Field(ge=-MAX_BIAS, le=MAX_BIAS)]
_Choices = Annotated[list[str], Field(fail_fast=True)]


def _as_list(stop: Any) -> Any:
    return ([stop] if stop else []) if isinstance(stop, str) else stop


Stops = Annotated[_Stops, BeforeValidator(_as_list, json_schema_input_type=str | _Stops)]


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Schema):
    definition: JsonObject = Field({}, alias="schema")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Schema, extra="forbid"):
    """Every field of this one changes the answer, so none is ignored."""

    json_schema: ObjectOrText | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None
    disable_fallback: bool = False  # there is nothing to fall back on
    disable_any_whitespace: Literal[False] = False
    disable_additional_properties: Literal[False] = False


class GenerationBody(QueuedBody):
    """Where a sampling field is None, the model's default holds."""

    unsupported: ClassVar[Mapping[str, object]] = {
        **QueuedBody.unsupported,
        "suffix": "",
        "functions": [],
        "function_call": "none",
        "allowed_token_ids": None,
        "use_beam_search": False,
        "length_penalty": 1,
        "logits_processors": [],
        "prompt_embeds": None,
        "structural_tag": None,
        "guided_whitespace_pattern": None,
        "return_tokens_as_token_ids": False,
        "modalities": ["text"],
        "audio": None,
        "web_search_options": None,
        "documents": [],
        "disable_chat_template": False,
    }

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    best_of: int | None = None
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    min_tokens: int = Field(0, ge=0)

    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 64)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float | None = Field(
        None, ge=REPETITION_PENALTIES[0], le=REPETITION_PENALTIES[1]
    )
    logit_bias: dict[int, _Bias] = Field(default_factory=dict, max_length=MAX_NAMED_TOKENS)
    bad_words: list[_Phrase] = Field(default_factory=list, max_length=MAX_BAD_WORDS, fail_fast=True)
    bad_words_token_ids: TokenIds = Field(default_factory=list, max_length=MAX_NAMED_TOKENS)

    stop: Stops = Field(default_factory=list)
    stop_token_ids: TokenIds = Field(default_factory=list, max_length=MAX_NAMED_TOKENS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: ObjectOrText | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None

    echo: bool = False
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    return_token_ids: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions | None = None

    @property
    def is_slow(self) -> bool:
        return not self.model_fields_set.isdisjoint(_GRAMMAR_FIELDS)

    def for_reply(self) -> JsonObject:
        options = self.stream_options and self.stream_options.model_dump()
        return super().for_reply() | {"stream_options": options}

    @property
    def length_field(self) -> str:
        return "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"

    @property
    def length(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def wanted_logprobs(self) -> int | None:
        """How many alternatives to report for each token; None for no log-probabilities."""
        raise NotImplementedError

    @property
    def wanted_prompt_logprobs(self) -> int | None:
        return self.prompt_logprobs


_GRAMMAR_FIELDS = {
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "tool_choice",
}


class CompletionBody(GenerationBody):
    unsupported: ClassVar[Mapping[str, object]] = {
        **GenerationBody.unsupported,
        "tools": [],
        "tool_choice": "none",
        "chat_template": None,
        "reasoning_max_tokens": None,
    }

    prompt: Prompts | None = None
    prompt_token_ids: Prompts | None = None
    add_special_tokens: bool = True
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    def for_reply(self) -> JsonObject:
        """A prompt of ids is left empty, since its request has them packed."""
        sources = (self.echo and (self.prompt_token_ids or self.prompt)) or []
        echoed = [source if isinstance(source, str) else [] for source in sources]
        return super().for_reply() | {"prompt": echoed or None}

    @property
    def wanted_logprobs(self) -> int | None:
        return self.logprobs

    @property
    def wanted_prompt_logprobs(self) -> int | None:
        if self.echo and self.logprobs is not None:
            return max(self.logprobs, self.prompt_logprobs or 0)
        return self.prompt_logprobs


class ChatBody(GenerationBody, Conversation):
    prompt_token_ids: TokenIds | None = None
    add_special_tokens: bool = False  # a template writes its own
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_max_tokens: int | None = Field(None, ge=0, lt=1 << 31)

    @property
    def is_slow(self) -> bool:
        return super().is_slow or self.can_be_costly

    @property
    def echoed(self) -> str:
        """The text that `echo` puts before the answer."""
        last = self.messages[-1] if self.echo and self.messages else None
        return last.text if last and last.role == "assistant" else ""

    def for_reply(self) -> JsonObject:
        messages = [{"role": "assistant", "content": self.echoed}] if self.echo else None
        return super().for_reply() | {"messages": messages}

    @property
    def wanted_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None
