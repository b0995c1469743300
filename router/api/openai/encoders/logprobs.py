"""Formats log-probabilities for chat, for completions, and as vLLM's `prompt_logprobs`."""

import codecs
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from baton.checkpoint.tokenizer import Tokenizer
from baton.core.request import Logprobs, Token
from router.api.json_encoding import Json

_LOWEST = -9999.0  # JSON has no infinity; this is what OpenAI sends


class TextOffsets:
    """Computes `text_offset`: the character of a choice's text at which each token begins."""

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def echo(self, tokens: Iterable[Token], text: str, skipped: Container[int]) -> list[int]:
        """Returns the offsets of an echoed prompt's tokens in its `text`.

        It counts from the end, since a tokenizer may add a start token or a space at the front.
        """
        offsets = self.advance(tokens, skipped)
        self._length += len(self._decoder.decode(b"", final=True))
        added, self._length = self._length - len(text), len(text)
        return [max(offset - added, 0) for offset in offsets]

    def advance(self, tokens: Iterable[Token], skipped: Container[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._length)
            if token.id not in skipped:
                self._length += len(self._decoder.decode(self._token_bytes(token.id)))
        return offsets


class LogprobEncoder:
    """Builds the log-probability fields of one response.

    Long lists are iterators, so that an entry exists only while it is being encoded.
    """

    def __init__(self, tokenizer: Tokenizer, names_by_id: bool = False) -> None:
        """With `names_by_id`, a token is shown as `token_id:N` in place of its text."""
        self._tokenizer = tokenizer
        self._names_by_id = names_by_id
        self._bytes: dict[int, bytes] = {}
        self._texts: dict[int, str] = {}

    def for_chat(self, tokens: Iterable[Token]) -> Json:
        content = (
            self._entry(token.id, logprobs.chosen)
            | {"top_logprobs": list(map(self._entry, logprobs.top_ids, logprobs.top_values))}
            for token in tokens
            if (logprobs := token.logprobs)
        )
        return {"content": content}

    def for_completion(self, tokens: Sequence[Token], top: int, offsets: list[int]) -> Json:
        return {
            "tokens": (self._name(token.id) for token in tokens),
            "token_logprobs": (t.logprobs and _finite(t.logprobs.chosen) for t in tokens),
            "top_logprobs": (t.logprobs and self._by_text(t.id, t.logprobs, top) for t in tokens),
            "text_offset": offsets,
        }

    def for_prompt(self, tokens: Iterable[Token], top: int) -> Iterator[Json | None]:
        """Returns the entries of vLLM's `prompt_logprobs`."""
        return (self._by_id(t.id, t.logprobs, top) if t.logprobs else None for t in tokens)

    def token_bytes(self, token_id: int) -> bytes:
        if token_id not in self._bytes:
            self._bytes[token_id] = self._tokenizer.token_bytes(token_id)
        return self._bytes[token_id]

    def _name(self, token_id: int) -> str:
        return f"token_id:{token_id}" if self._names_by_id else self._text(token_id)

    def _text(self, token_id: int) -> str:
        if (text := self._texts.get(token_id)) is None:
            text = self._texts[token_id] = self.token_bytes(token_id).decode(errors="replace")
        return text

    def _entry(self, token_id: int, logprob: float) -> Json:
        data = list(self.token_bytes(token_id))
        return {"token": self._name(token_id), "logprob": _finite(logprob), "bytes": data}

    def _by_text(self, chosen_id: int, logprobs: Logprobs, top: int) -> dict[str, float]:
        alternatives: dict[str, float] = {}
        for token_id, value, _ in _ranked(chosen_id, logprobs, top):
            alternatives.setdefault(self._name(token_id), value)  # two may have the same text
        return alternatives

    def _by_id(self, chosen_id: int, logprobs: Logprobs, top: int) -> Json:
        return {
            str(token_id): {"logprob": value, "rank": rank, "decoded_token": self._text(token_id)}
            for token_id, value, rank in _ranked(chosen_id, logprobs, top)
        }


def _ranked(chosen_id: int, logprobs: Logprobs, top: int) -> list[tuple[int, float, int]]:
    """Returns the likeliest tokens and then the chosen one, each with its value and rank."""
    best = zip(logprobs.top_ids, map(_finite, logprobs.top_values), range(1, top + 1), strict=False)
    return [*best, (chosen_id, _finite(logprobs.chosen), logprobs.rank)]


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST else _LOWEST
