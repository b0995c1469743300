"""A request as nodes see it, and the outputs that answer it."""

from dataclasses import dataclass
from enum import StrEnum

from baton.core.packed_ids import PackedIds

MAX_CHOICES = 128
# Beyond these, logits could overflow.
MAX_BIAS = 100.0
REPETITION_PENALTIES = 0.01, 100.0


class FinishReason(StrEnum):
    """Why a choice ended."""

    STOP = "stop"
    LENGTH = "length"
    ABORT = "abort"


class PoolingType(StrEnum):
    """How a prompt's hidden states are reduced to one embedding."""

    LAST = "last"
    MEAN = "mean"


@dataclass(frozen=True, slots=True)
class TokenBias:
    """An amount that is added to one token's logit: an entry of `logit_bias`."""

    token_id: int
    amount: float


@dataclass(frozen=True, slots=True)
class BadWord:
    """A token sequence that must not be generated. Its last token is banned after the others."""

    token_ids: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class ReasoningConfig:
    """The tags around the reasoning that an answer may begin with, and its token budget."""

    start: str
    end: str
    is_open: bool  # the prompt ends inside the reasoning
    max_tokens: int | None = None  # after these, the end tag is forced


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How to sample a request's tokens, when to stop, and what else to return.

    The router has resolved them: `seed` is always set, and `stop_token_ids` includes the model's
    end tokens. `n` is in `Request.choices`, and stop strings stay in the router.
    """

    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    seed: int = 0
    stop_token_ids: tuple[int, ...] = ()
    top_logprobs: int | None = None  # None reports no log-probabilities at all
    processed_logprobs: bool = False  # report them after logits processing and temperature

    # For the logits processors.
    min_p: float = 0.0
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    biases: tuple[TokenBias, ...] = ()
    bad_words: tuple[BadWord, ...] = ()
    grammar: str | None = None  # in llguidance's format; it applies after the reasoning
    reasoning: ReasoningConfig | None = None

    # Outputs for the prompt.
    prompt_logprobs: int | None = None  # as `top_logprobs`
    pooling: PoolingType | None = None

    allowed_token_ids: tuple[int, ...] = ()  # for a logits processor; if empty, all are allowed


@dataclass(frozen=True, slots=True)
class MediaItem:
    """An image or a video in a prompt. A node requests the file itself separately, by digest."""

    digest: bytes  # SHA-256 of all that its embeddings depend on, besides the model
    start: int  # its placeholder tokens are within [start, end) of the prompt
    end: int
    tile_starts: tuple[int, ...] = ()  # where the tokens of each tile begin
    frames: tuple[int, ...] = ()  # of a video: the number of the frame that each tile shows


@dataclass(frozen=True, slots=True)
class Adapter:
    """One version of a LoRA adapter. Nodes know it by its digest, and only show its name."""

    name: str
    digest: str  # SHA-256 of its config and its weights, in hex


@dataclass(frozen=True, slots=True)
class Request:
    """All that a node needs to start a request, or to resume a choice from what it emitted."""

    token_ids: PackedIds  # the prompt, then the tokens emitted so far. Never changed in place
    prompt_len: int
    params: SamplingParams
    choices: tuple[int, ...] = (0,)  # their indices; each has its own sampling noise
    cache_salt: str = ""  # only requests with the same salt share cached blocks
    media: tuple[MediaItem, ...] = ()
    traceparent: str = ""  # the router's span, if the request is traced
    adapter: Adapter | None = None  # None for the base model

    @property
    def max_len(self) -> int:
        return self.prompt_len + self.params.max_tokens


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The log-probabilities of the token at one position, and of the likeliest tokens there."""

    chosen: float
    top_ids: tuple[int, ...]
    top_values: tuple[float, ...]
    rank: int = 1  # of the chosen token; the likeliest has rank 1


@dataclass(frozen=True, slots=True)
class Token:
    """A sampled token, with log-probabilities if the request asked for them."""

    id: int
    logprobs: Logprobs | None = None


@dataclass(frozen=True, slots=True)
class PromptOutput:
    """The log-probabilities or the embedding from one chunk of a prompt.

    A prompt that is recomputed produces its outputs again.
    """

    start: int = 0  # the position that `logprobs` begin at; the very first token has none
    logprobs: tuple[Logprobs, ...] = ()
    embedding: tuple[float, ...] = ()  # comes with the last chunk
