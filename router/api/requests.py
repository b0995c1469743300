"""Checks a body against the model, and makes of it the request that nodes see."""

import secrets
from collections.abc import Sequence
from http import HTTPStatus

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.tokenizer import Tokenizer
from baton.core.errors import RequestError
from baton.core.request import Request, SamplingParams
from router.api.bodies import Body, ChatBody, CompletionBody
from router.text import Detokenizer, spell_out

# Below this, dividing by the temperature overflows, and the answer would be the greedy one anyway.
GREEDY_BELOW = 1e-5
COMPLETION_MAX_TOKENS = 16  # OpenAI's default


class ServedModel:
    def __init__(self, name: str, root: str, config: ModelConfig) -> None:
        self.name = name
        self.root = root
        self.tokenizer = Tokenizer(config.folder)
        self._spellings = spell_out(self.tokenizer)
        self._vocab_size = config.vocab_size
        self._eos_token_ids = self.tokenizer.end_ids(config)

    def detokenizer(self, prompt: Sequence[int] = ()) -> Detokenizer:
        return Detokenizer(self.tokenizer, self._spellings, prompt)

    def chat_request(self, data: bytes, max_model_len: int) -> tuple[Body, Request]:
        body = ChatBody.parse(data)
        self._check_name(body)
        text = self.tokenizer.render_chat([message.for_template() for message in body.messages])
        prompt = self._encode(body, text, max_model_len, add_special_tokens=False)  # it has them
        return body, self._request(body, prompt, max_model_len, default_max_tokens=max_model_len)

    def completion_request(self, data: bytes, max_model_len: int) -> tuple[Body, Request]:
        body = CompletionBody.parse(data)
        self._check_name(body)
        prompt = body.prompt
        if isinstance(prompt, str):
            prompt = self._encode(body, prompt, max_model_len, add_special_tokens=True)
        return body, self._request(body, prompt, max_model_len, COMPLETION_MAX_TOKENS)

    def _check_name(self, body: Body) -> None:
        if body.model and body.model != self.name:
            raise RequestError(
                f"the model {body.model[:200]!r} is not served here; {self.name!r} is",
                param="model",
                status=HTTPStatus.NOT_FOUND,
            )

    def _encode(
        self, body: Body, text: str, max_model_len: int, add_special_tokens: bool
    ) -> list[int]:
        if len(text) > max_model_len * self.tokenizer.longest_token:  # do not even tokenize it
            raise RequestError(
                f"prompt has {len(text):,} characters; --max-model-len is {max_model_len:,} tokens",
                param=body.prompt_field,
            )
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _request(
        self, body: Body, prompt: list[int], max_model_len: int, default_max_tokens: int
    ) -> Request:
        self._check_prompt(prompt, body.prompt_field, max_model_len)
        room = max_model_len - len(prompt)
        max_tokens = body.max_completion_tokens or body.max_tokens or min(default_max_tokens, room)
        if max_tokens > room:
            raise RequestError(
                f"prompt has {len(prompt):,} tokens and {body.length_field} is {max_tokens:,}; "
                f"--max-model-len is {max_model_len:,} for both together",
                param=body.length_field,
            )
        params = SamplingParams(
            max_tokens=max_tokens,
            temperature=body.temperature if body.temperature >= GREEDY_BELOW else 0.0,
            top_p=body.top_p,
            top_k=body.top_k if 0 < body.top_k < self._vocab_size else 0,
            seed=secrets.randbits(64) if body.seed is None else body.seed % (1 << 64),
            stop_token_ids=() if body.ignore_eos else self._eos_token_ids,
            top_logprobs=body.wanted_logprobs and min(body.wanted_logprobs, self._vocab_size),
        )
        return Request(tuple(prompt), len(prompt), params)

    def _check_prompt(self, prompt: list[int], field: str, max_model_len: int) -> None:
        if not prompt:
            raise RequestError("prompt is empty", param=field)
        if len(prompt) >= max_model_len:
            raise RequestError(
                f"prompt has {len(prompt):,} tokens; --max-model-len is {max_model_len:,}, "
                "and the answer needs at least one",
                param=field,
            )
        for token_id in (min(prompt), max(prompt)):
            if not 0 <= token_id < self._vocab_size:
                raise RequestError(
                    f"prompt has token id {token_id}; ids go from 0 to {self._vocab_size - 1}",
                    param=field,
                )
