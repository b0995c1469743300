"""Log-probabilities in the three shapes that clients know."""

import codecs
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from baton.checkpoint.tokenizer import Tokenizer
from baton.core.request import Logprobs, Token
from router.api.json_encoding import Json
from router.outputs.choice import ChoiceState

_LOWEST = -9999.0  # JSON has no infinity; this is what OpenAI sends


def scored_prompt(choice: ChoiceState) -> list[Token]:
    """A choice that ran apart from its leader has read the prompt itself."""
    scores = choice.sequence.prompt_logprobs or choice.leader.prompt_logprobs
    return list(map(Token, choice.sequence.request.token_ids, [None, *scores]))


class TextOffsets:
    """Follows a choice's text, to say at which character each token begins."""

    def __init__(self, spell: Callable[[int], bytes]) -> None:
        self._spell = spell
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def echo(self, tokens: Iterable[Token], text: str, skipped: Container[int]) -> list[int]:
        """Counts from the end: a tokenizer may have put a start token or a space before `text`."""
        offsets = self.advance(tokens, skipped)
        self._length += len(self._decoder.decode(b"", final=True))
        added, self._length = self._length - len(text), len(text)
        return [max(offset - added, 0) for offset in offsets]

    def advance(self, tokens: Iterable[Token], skipped: Container[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._length)
            if token.id not in skipped:
                self._length += len(self._decoder.decode(self._spell(token.id)))
        return offsets


class LogprobEncoder:
    """Gives long lists as iterators, so that an entry exists only while it is being encoded."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._spellings: dict[int, bytes] = {}
        self._texts: dict[int, str] = {}

    def for_chat(self, tokens: Iterable[Token]) -> Json:
        content = (
            self._entry(token.id, scores.chosen)
            | {"top_logprobs": list(map(self._entry, scores.top_ids, scores.top_values))}
            for token in tokens
            if (scores := token.logprobs)
        )
        return {"content": content}

    def for_completion(self, tokens: Sequence[Token], top: int, offsets: list[int]) -> Json:
        return {
            "tokens": (self._text(token.id) for token in tokens),
            "token_logprobs": (t.logprobs and _finite(t.logprobs.chosen) for t in tokens),
            "top_logprobs": (t.logprobs and self._by_text(t.id, t.logprobs, top) for t in tokens),
            "text_offset": offsets,
        }

    def for_prompt(self, tokens: Iterable[Token], top: int) -> Iterator[Json | None]:
        """As vLLM's `prompt_logprobs`."""
        return (self._by_id(t.id, t.logprobs, top) if t.logprobs else None for t in tokens)

    def spell(self, token_id: int) -> bytes:
        if token_id not in self._spellings:
            self._spellings[token_id] = self._tokenizer.token_bytes(token_id)
        return self._spellings[token_id]

    def _text(self, token_id: int) -> str:
        if (text := self._texts.get(token_id)) is None:
            text = self._texts[token_id] = self.spell(token_id).decode(errors="replace")
        return text

    def _entry(self, token_id: int, logprob: float) -> Json:
        data = list(self.spell(token_id))
        return {"token": self._text(token_id), "logprob": _finite(logprob), "bytes": data}

    def _by_text(self, chosen_id: int, scores: Logprobs, top: int) -> dict[str, float]:
        alternatives: dict[str, float] = {}
        for token_id, value, _ in _ranked(chosen_id, scores, top):
            alternatives.setdefault(self._text(token_id), value)  # two may spell alike
        return alternatives

    def _by_id(self, chosen_id: int, scores: Logprobs, top: int) -> Json:
        return {
            str(token_id): {"logprob": value, "rank": rank, "decoded_token": self._text(token_id)}
            for token_id, value, rank in _ranked(chosen_id, scores, top)
        }


def _ranked(chosen_id: int, scores: Logprobs, top: int) -> list[tuple[int, float, int]]:
    """The likeliest tokens and then the chosen one, each with its value and its rank."""
    best = zip(scores.top_ids, map(_finite, scores.top_values), range(1, top + 1), strict=False)
    return [*best, (chosen_id, _finite(scores.chosen), scores.rank)]


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST else _LOWEST
