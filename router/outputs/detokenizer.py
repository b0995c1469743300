"""Turns tokens into text as they arrive, and ends the text at a stop string."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

from tokenizers.decoders import ByteLevel, DecodeStream

from baton.checkpoint.tokenizer import Tokenizer

_CONTEXT_TOKENS = 6
_REPLACEMENT_CHARACTER = "\ufffd"


def decode_vocabulary(tokenizer: Tokenizer) -> tuple[str, ...]:
    """Returns a table of each token's text, for the detokenizer's fast path.

    An entry is empty if the token is not whole characters. The whole table is empty unless the
    tokenizer is byte-level, because otherwise a token's text can depend on its neighbours.
    """
    backend = tokenizer.backend
    if not isinstance(backend.decoder, ByteLevel):
        return ()
    texts = (backend.decode([token_id]) for token_id in range(backend.get_vocab_size()))
    return tuple("" if _REPLACEMENT_CHARACTER in text else text for text in texts)


class Detokenizer:
    """Decodes one choice incrementally. It holds back a character until all its bytes arrive."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        token_texts: Sequence[str],
        kept: Mapping[int, str],
        prompt: Sequence[int] = (),
    ) -> None:
        """Special tokens are dropped, unless they are `kept`.

        Pass `prompt` if the text continues it, because some tokenizers drop a text's first space.
        """
        self._kept = kept
        self._token_texts = token_texts
        self._tokenizer = tokenizer
        self._context = prompt[-_CONTEXT_TOKENS:]
        self._stream: DecodeStream | None = None  # made for the first token outside the table
        self._held: list[int] = []

    def push(self, token_id: int) -> str:
        """Returns the text that this token completes."""
        if not self._held and token_id < len(texts := self._token_texts) and texts[token_id]:
            return texts[token_id]
        if token_id in self._kept:
            if unfinished := self.flush():
                self._stream = self._stream_after(())
            return unfinished + self._kept[token_id]
        self._held.append(token_id)
        self._stream = self._stream or self._stream_after(self._context)
        try:
            text = self._stream.step(self._tokenizer.backend, token_id)
        except Exception:  # tokenizers raises this when a stray byte changes earlier text
            self._stream = self._stream_after(self._held)
            return self.flush()
        if text:
            self._held.clear()
        return text or ""

    def flush(self) -> str:
        """Returns the text of the tokens that were held back."""
        held, self._held = self._held, []
        return self._tokenizer.decode(held) if held else ""

    def _stream_after(self, token_ids: Sequence[int]) -> DecodeStream:
        context = list(token_ids[-_CONTEXT_TOKENS:])
        if self._tokenizer.decode(context).endswith(_REPLACEMENT_CHARACTER):
            context = []  # or the stream would emit the context's unfinished character
        return DecodeStream(context, skip_special_tokens=True)


class StopStringMatcher:
    """Ends a text at its first stop string. It holds back text that may be the start of one."""

    def __init__(self, stops: Sequence[str], include_stop: bool = False) -> None:
        self._include_stop = include_stop
        self._stops = sorted(stops)
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str) -> str:
        """Returns the text that is safe to send, and sets `matched` at a stop string."""
        if not self._stops:
            return text
        text, seen = self._held + text, len(self._held)
        # The match that ends first wins, as if the text had come one character at a time.
        matches = [
            (at + len(stop), at)
            for stop in self._stops
            if (at := text.find(stop, max(seen - len(stop) + 1, 0))) >= 0
        ]
        if matches:
            end, start = min(matches)
            self.matched, self._held = text[start:end], ""
            return text[: end if self._include_stop else start]
        # Over a whole answer this skips each character once, however the stop strings overlap.
        safe = next(
            (at for at in range(len(text)) if self._is_prefix_of_stop(text[at:])), len(text)
        )
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _is_prefix_of_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
