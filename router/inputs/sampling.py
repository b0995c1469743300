"""Makes the parameters that nodes see from a body and the model's defaults."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.generation import SamplingDefaults
from baton.core.errors import RequestError
from baton.core.packed_ids import PackedIds
from baton.core.request import BadWord, ReasoningConfig, Request, SamplingParams, TokenBias
from baton.core.settings import LogprobsMode
from router.api.body import MAX_REQUEST_CHOICES
from router.api.openai.schemas.generation import GenerationBody
from router.inputs.prompts import PromptRenderer

T = TypeVar("T")

# Below this, dividing by the temperature overflows, and the answer would be the greedy one anyway.
GREEDY_BELOW = 1e-5
MAX_BANNED_TOKENS = 16_384  # in all the phrases that `bad_words` come to
# Each prompt of a batch takes its own copy of the grammar and the token lists to a node.
MAX_BATCH_RULES_BYTES = 16 << 20
_BYTES_PER_NAMED_TOKEN = 128  # as Python objects, which the router builds and encodes for each copy


class SamplingParamsBuilder:
    def __init__(
        self,
        config: ModelConfig,
        end_ids: tuple[int, ...],
        prompter: PromptRenderer,
        mode: LogprobsMode,
    ) -> None:
        self._defaults = config.sampling
        self._vocab_size = config.vocab_size
        self._end_ids = end_ids
        self._prompter = prompter
        self._mode = mode
        self._always_banned = tuple(BadWord((each,)) for each in config.sampling.banned_token_ids)

    def stop_strings(self, body: GenerationBody) -> list[str]:
        """Returns the body's stop strings and the model's, which count as its end tokens do."""
        return [*body.stop, *(() if body.ignore_eos else self._defaults.stop_strings)]

    def requests(
        self,
        body: GenerationBody,
        prompts: Sequence[PackedIds],
        max_model_len: int,
        usual_length: int,
        grammar: str | None,
        thinking: ReasoningConfig | None = None,
    ) -> list[Request]:
        """`usual_length` is for when neither the body nor the model names one."""
        limits = [self._limits(body, len(each), max_model_len, usual_length) for each in prompts]
        params = self._params(body, *limits[0], grammar, thinking)
        _check_batch(body, params, len(prompts))
        requests = [Request(prompts[0], len(prompts[0]), params, cache_salt=body.cache_salt)]
        for prompt, (least, most) in zip(prompts[1:], limits[1:], strict=True):
            own = replace(params, min_tokens=least, max_tokens=most, seed=_seed(body))
            requests.append(Request(prompt, len(prompt), own, cache_salt=body.cache_salt))
        return requests

    def _limits(
        self, body: GenerationBody, prompt_len: int, max_model_len: int, usual_length: int
    ) -> tuple[int, int]:
        """Returns the fewest and the most tokens that the answer to one prompt may have."""
        defaults = self._defaults
        least = body.min_tokens
        if "min_tokens" not in body.model_fields_set:
            least = _given(defaults.min_new_tokens, max(defaults.min_length - prompt_len, 0))
        usual_length = max(_default_length(defaults, prompt_len, usual_length), least)
        most = _length(body, prompt_len, max_model_len, usual_length)
        return min(least, most), most

    def _params(
        self,
        body: GenerationBody,
        min_tokens: int,
        max_tokens: int,
        grammar: str | None,
        thinking: ReasoningConfig | None,
    ) -> SamplingParams:
        self._prompter.check_ids(body.stop_token_ids, "stop_token_ids")
        self._prompter.check_ids(body.logit_bias, "logit_bias")
        defaults, size = self._defaults, self._vocab_size
        temperature = _given(body.temperature, defaults.temperature)
        top_k = _given(body.top_k, defaults.top_k)
        top, prompt_top = body.wanted_logprobs, body.wanted_prompt_logprobs
        banned = self._banned(body) if body.bad_words or body.bad_words_token_ids else ()
        return SamplingParams(
            max_tokens=max_tokens,
            temperature=temperature if temperature >= GREEDY_BELOW else 0.0,
            top_p=_given(body.top_p, defaults.top_p),
            top_k=top_k if 0 < top_k < size else 0,
            seed=_seed(body),
            stop_token_ids=(*(() if body.ignore_eos else self._end_ids), *body.stop_token_ids),
            top_logprobs=top and min(top, size),
            processed_logprobs=top is not None and self._mode is LogprobsMode.PROCESSED,
            min_p=_given(body.min_p, defaults.min_p),
            min_tokens=min_tokens,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            repetition_penalty=_given(body.repetition_penalty, defaults.repetition_penalty),
            biases=tuple(TokenBias(*each) for each in body.logit_bias.items()),
            bad_words=self._always_banned + banned,
            grammar=grammar,
            reasoning=thinking,
            prompt_logprobs=prompt_top and min(prompt_top, size),
        )

    def _banned(self, body: GenerationBody) -> tuple[BadWord, ...]:
        """A word has other tokens after a space than at the start of a text."""
        self._prompter.check_ids(body.bad_words_token_ids, "bad_words_token_ids")
        words = [word.lstrip(" ") or word for word in body.bad_words]
        spellings = [*words, *(f" {word}" for word in words)]
        phrases = [self._prompter.encode(each, "bad_words", False) for each in spellings]
        token_ids = [token_id for phrase in phrases for token_id in phrase]
        if len(token_ids) > MAX_BANNED_TOKENS:
            raise RequestError(
                f"bad_words come to {len(token_ids):,} tokens; the limit is {MAX_BANNED_TOKENS:,}",
                param="bad_words",
            )
        self._prompter.check_ids(token_ids, "bad_words")
        phrases += [[token_id] for token_id in body.bad_words_token_ids]
        return tuple(BadWord(tuple(phrase)) for phrase in phrases if phrase)


def _given(value: T | None, default: T) -> T:
    return default if value is None else value


def _seed(body: GenerationBody) -> int:
    return secrets.randbits(64) if body.seed is None else body.seed % (1 << 64)


def _default_length(defaults: SamplingDefaults, prompt_len: int, usual: int) -> int:
    """Returns the length for a body that names none. A prompt past `max_length` is still served."""
    if defaults.max_new_tokens:
        return defaults.max_new_tokens
    room = (defaults.max_length or 0) - prompt_len
    return min(usual, room) if room > 0 else usual


def _length(body: GenerationBody, prompt_len: int, max_model_len: int, usual: int) -> int:
    room, field = max_model_len - prompt_len, body.length_field
    length = _given(body.length, min(usual, room))
    if length == 0 and not body.echo and body.prompt_logprobs is None:
        raise RequestError(
            f"{field} must be at least 1, not 0, without echo or prompt_logprobs", param=field
        )
    if length > room:
        raise RequestError(
            f"prompt has {prompt_len:,} tokens and {field} is {length:,}; "
            f"--max-model-len is {max_model_len:,} for both together",
            param=field,
        )
    if body.min_tokens > length:
        raise RequestError(
            f"min_tokens is {body.min_tokens:,}, but the answer can have only {length:,} tokens",
            param="min_tokens",
        )
    return max(length, 1)  # a node always draws one


def _check_batch(body: GenerationBody, params: SamplingParams, prompts: int) -> None:
    if body.best_of not in (None, 1, body.n):
        raise RequestError("best_of is supported only where it equals n", param="best_of")
    if prompts * body.n > MAX_REQUEST_CHOICES:
        raise RequestError(
            f"{prompts:,} prompts with n={body.n} make {prompts * body.n:,} choices; "
            f"the limit is {MAX_REQUEST_CHOICES:,}",
            param="n",
        )
    named = len(params.biases) + len(params.stop_token_ids)
    named += sum(len(phrase.token_ids) for phrase in params.bad_words)
    size_bytes = len(params.grammar or "") + named * _BYTES_PER_NAMED_TOKEN
    if prompts * size_bytes > MAX_BATCH_RULES_BYTES:
        raise RequestError(
            f"{prompts:,} prompts each need {size_bytes:,} bytes of grammar and token lists; "
            f"the limit is {MAX_BATCH_RULES_BYTES >> 20} MiB in all",
            param="prompt",
        )
