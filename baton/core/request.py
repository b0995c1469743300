"""A request as nodes see it, and the tokens that answer it."""

from dataclasses import dataclass
from enum import StrEnum


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"


@dataclass(frozen=True, slots=True)
class SamplingParams:
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    seed: int = 0
    stop_token_ids: tuple[int, ...] = ()
    top_logprobs: int | None = None  # None reports no log-probabilities at all


@dataclass(frozen=True, slots=True)
class Request:
    """All that a node needs to start a request, or to resume it from what was emitted."""

    token_ids: tuple[int, ...]  # the prompt, then the tokens emitted so far
    prompt_len: int
    params: SamplingParams

    @property
    def max_len(self) -> int:
        return self.prompt_len + self.params.max_tokens


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The model's own distribution at one position, before temperature and filters."""

    chosen: float
    top_ids: tuple[int, ...]
    top_values: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    logprobs: Logprobs | None = None
