"""Turns tokens into text as they come, and ends it at a stop string."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

from tokenizers.decoders import ByteLevel, DecodeStream

from baton.checkpoint.tokenizer import Tokenizer

_CONTEXT_TOKENS = 6
_UNFINISHED = "\ufffd"


def decode_vocabulary(tokenizer: Tokenizer) -> tuple[str, ...]:
    """Each token's text, where that is whole characters and no neighbour can change it; else ""."""
    backend = tokenizer.backend
    if not isinstance(backend.decoder, ByteLevel):
        return ()
    texts = (backend.decode([token_id]) for token_id in range(backend.get_vocab_size()))
    return tuple("" if _UNFINISHED in text else text for text in texts)


class Detokenizer:
    """Holds back the bytes of a character until all of them are there."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        spellings: Sequence[str],
        kept: Mapping[int, str],
        prompt: Sequence[int] = (),
    ) -> None:
        """Special tokens are dropped, unless they are `kept`.

        With `prompt`, the text continues it: some tokenizers drop a text's first space.
        """
        self._kept = kept
        self._spellings = spellings
        self._tokenizer = tokenizer
        self._stream = self._stream_after(prompt)
        self._held: list[int] = []

    def push(self, token_id: int) -> str:
        spellings = self._spellings
        if not self._held and token_id < len(spellings) and (spelling := spellings[token_id]):
            return spelling
        if token_id in self._kept:
            if unfinished := self.flush():
                self._stream = self._stream_after(())
            return unfinished + self._kept[token_id]
        self._held.append(token_id)
        try:
            text = self._stream.step(self._tokenizer.backend, token_id)
        except Exception:  # untyped: a stray byte has changed how earlier ones decode
            self._stream = self._stream_after(self._held)
            return self.flush()
        if text:
            self._held.clear()
        return text or ""

    def flush(self) -> str:
        held, self._held = self._held, []
        return self._tokenizer.decode(held)

    def _stream_after(self, token_ids: Sequence[int]) -> DecodeStream:
        context = list(token_ids[-_CONTEXT_TOKENS:])
        if self._tokenizer.decode(context).endswith(_UNFINISHED):
            context = []  # or the stream would emit it
        return DecodeStream(context, skip_special_tokens=True)


class StopStringMatcher:
    """Holds back text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool = False) -> None:
        self._keeps_stop = keeps_stop
        self._stops = sorted(stops)
        self._held = ""
        self.found = False

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        text, seen = self._held + text, len(self._held)
        # The one that ends first, as if the text had come a character at a time.
        matches = [
            (at + len(stop), at)
            for stop in self._stops
            if (at := text.find(stop, max(seen - len(stop) + 1, 0))) >= 0
        ]
        if matches:
            self.found, self._held = True, ""
            end, start = min(matches)
            return text[: end if self._keeps_stop else start]
        # Each character is passed over once in a whole answer, however the stop strings overlap.
        safe = next((at for at in range(len(text)) if self._begins_one(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_one(self, text: str) -> bool:
        place = bisect_left(self._stops, text)
        return place < len(self._stops) and self._stops[place].startswith(text)
