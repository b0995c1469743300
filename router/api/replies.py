"""OpenAI's JSON for an answer, whole or in chunks."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii

from baton.checkpoint.tokenizer import Tokenizer
from baton.core.errors import RequestError
from baton.core.request import Logprobs, Token
from router.answer import Piece
from router.api.bodies import Body

Json = dict[str, object]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity; this is what OpenAI sends


def error_json(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    code = error.status.name.lower()
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": code}}


def event(data: Json) -> bytes:
    # ASCII only: some clients split lines at U+2028 and its like.
    return b"data: %b\n\n" % json.dumps(data, separators=(",", ":")).encode()


class Reply(ABC):
    """Formats one answer. Give it each piece once, in order."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, model: str, prompt_tokens: int, tokenizer: Tokenizer) -> None:
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self.body = body
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._prompt_tokens = prompt_tokens
        self._completion_tokens = 0
        self._tokenizer = tokenizer
        self._is_plain = body.wanted_logprobs is None and not body.return_token_ids
        self._around_text: tuple[bytes, bytes] | None = None

    def whole(self, pieces: Sequence[Piece]) -> Json:
        text = "".join(piece.text for piece in pieces)
        tokens = [token for piece in pieces for token in piece.tokens]
        choice = self._choice(Piece(text, tokens, pieces[-1].finish_reason), self._whole_text(text))
        usage = self._usage()
        return {**self._head, "object": self.whole_object, "choices": [choice], "usage": usage}

    def chunk(self, piece: Piece) -> bytes:
        """Plain chunks between the first and the last differ only in their text."""
        if self._around_text and not piece.finish_reason:
            self._completion_tokens += len(piece.tokens)
            return encode_basestring_ascii(piece.text).encode().join(self._around_text)
        is_second = self._completion_tokens and not self._around_text
        if self._is_plain and is_second:  # not sooner: a client is waiting for the first
            before, _, after = self._full_chunk(Piece("", [], None)).rpartition(b'""')
            self._around_text = before, after
        return self._full_chunk(piece)

    def usage_chunk(self) -> bytes:
        usage = self._usage()
        return event({**self._head, "object": self.chunk_object, "choices": [], "usage": usage})

    def _full_chunk(self, piece: Piece) -> bytes:
        choice = self._choice(piece, self._chunk_text(piece.text))
        return event({**self._head, "object": self.chunk_object, "choices": [choice]})

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_text(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: list[tuple[int, Logprobs]]) -> Json: ...

    def _choice(self, piece: Piece, text: Json) -> Json:
        self._completion_tokens += len(piece.tokens)
        choice = {"index": 0, **text, "logprobs": None, "finish_reason": piece.finish_reason}
        if self.body.wanted_logprobs is not None:
            choice["logprobs"] = self._logprobs(_with_logprobs(piece.tokens))
        if self.body.return_token_ids:
            choice["token_ids"] = [token.id for token in piece.tokens]
        return choice

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }

    def _spell(self, token_id: int) -> str:
        return self._tokenizer.decode([token_id], skip_special_tokens=False)


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _chunk_text(self, text: str) -> Json:
        # The role rides with the first token: load generators time the first chunk.
        role = {} if self._completion_tokens else {"role": "assistant"}
        return {"delta": {**role, "content": text}}

    def _logprobs(self, tokens: list[tuple[int, Logprobs]]) -> Json:
        content = [
            self._entry(token_id, logprobs.chosen)
            | {"top_logprobs": list(map(self._entry, logprobs.top_ids, logprobs.top_values))}
            for token_id, logprobs in tokens
        ]
        return {"content": content}

    def _entry(self, token_id: int, logprob: float) -> Json:
        text = self._spell(token_id)
        data = None if "\ufffd" in text else list(text.encode())  # part of a character
        return {"token": text, "logprob": _finite(logprob), "bytes": data}


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    _text_offset = 0

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    _chunk_text = _whole_text

    def _logprobs(self, tokens: list[tuple[int, Logprobs]]) -> Json:
        texts = [self._spell(token_id) for token_id, _ in tokens]
        offsets = []
        for text in texts:
            offsets.append(self._text_offset)
            self._text_offset += len(text)
        return {
            "tokens": texts,
            "token_logprobs": [_finite(logprobs.chosen) for _, logprobs in tokens],
            "top_logprobs": [self._alternatives(logprobs) for _, logprobs in tokens],
            "text_offset": offsets,
        }

    def _alternatives(self, logprobs: Logprobs) -> dict[str, float]:
        alternatives: dict[str, float] = {}
        for token_id, value in zip(logprobs.top_ids, logprobs.top_values, strict=True):
            alternatives.setdefault(self._spell(token_id), _finite(value))  # two may spell alike
        return alternatives


def _with_logprobs(tokens: list[Token]) -> list[tuple[int, Logprobs]]:
    return [(token.id, token.logprobs) for token in tokens if token.logprobs]


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
