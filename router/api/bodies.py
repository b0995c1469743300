"""The bodies of the OpenAI routes, and how a bad one is refused."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)

from baton.core.errors import RequestError

MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_TOP_LOGPROBS = 20
MAX_MESSAGES = 10_000
MAX_PARTS = 1000  # of one message

# Fields that would change the answer and that we do not implement, with the value that asks for
# nothing. Ignoring them would be a wrong answer. Fields that we have never heard of are ignored.
_UNSUPPORTED: dict[str, object] = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "min_p": 0,
    "min_tokens": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "bad_words": [],
    "stop_token_ids": [],
    "include_stop_str_in_output": False,
    "skip_special_tokens": True,
    "add_generation_prompt": True,
    "continue_final_message": False,
    "chat_template": None,
    "chat_template_kwargs": {},
    "prompt_logprobs": None,
    "response_format": {"type": "text"},
    "structured_outputs": None,
    "guided_json": None,
    "guided_regex": None,
    "guided_choice": None,
    "guided_grammar": None,
    "tools": [],
    "functions": [],
    "allowed_token_ids": None,
    "use_beam_search": False,
    "truncate_prompt_tokens": None,
}


class _Model(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


class StreamOptions(_Model):
    include_usage: bool = False


class Body(_Model):
    """What both routes take."""

    model_config = ConfigDict(extra="allow")
    prompt_field: ClassVar[str]

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 64)
    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]] = Field(
        default_factory=list, max_length=MAX_STOP_STRINGS, fail_fast=True
    )
    ignore_eos: bool = False
    return_token_ids: bool = False
    tool_choice: Literal["none", "auto"] = "none"  # there are no tools to choose from
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = cls.model_validate_json(data)
        except ValidationError as error:
            raise _refusal(error) from error
        for name, value in (body.model_extra or {}).items():
            if name in _UNSUPPORTED and value != _UNSUPPORTED[name]:
                raise RequestError(f"{name} is not supported; leave it out", param=name)
        return body

    @property
    def length_field(self) -> str:
        return "max_completion_tokens" if self.max_completion_tokens else "max_tokens"

    @property
    def wanted_logprobs(self) -> int | None:
        """How many alternatives to report for each token; None for no log-probabilities."""
        raise NotImplementedError


class CompletionBody(Body):
    prompt_field = "prompt"

    prompt: str | Annotated[list[StrictInt], Field(fail_fast=True)]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _one_prompt(cls, prompt: Any, validate: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            [prompt] = prompt
        try:
            return validate(prompt)
        except ValidationError:
            raise ValueError("give one prompt, as text or as a list of token ids") from None

    @property
    def wanted_logprobs(self) -> int | None:
        return self.logprobs


class TextPart(_Model):
    type: Literal["text"]
    text: str


class ChatMessage(_Model):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] = Field([], max_length=MAX_PARTS, fail_fast=True)

    @field_validator("content", mode="before")
    @classmethod
    def _text_or_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class ChatBody(Body):
    prompt_field = "messages"

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def wanted_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None


def _refusal(error: ValidationError) -> RequestError:
    first = error.errors()[0]
    field = ".".join(map(str, first["loc"]))
    problem = first["msg"].removeprefix("Value error, ")
    if isinstance(first["input"], int | float):
        problem += f", not {first['input']}"
    return RequestError(f"{field or 'the body'}: {problem}", param=field or None)
