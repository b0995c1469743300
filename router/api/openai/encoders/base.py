"""What the replies of both generating routes share: the envelope, usage, and cheap chunks."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from json.encoder import encode_basestring_ascii
from typing import Generic, TypeVar

from baton.core.request import MediaItem
from router.api.json_encoding import Json, encode, event
from router.api.openai.encoders.logprobs import LogprobEncoder, scored_prompt
from router.api.openai.schemas.generation import GenerationBody, StreamOptions
from router.inputs.processor import InputProcessor
from router.outputs.choice import ChoiceState, OutputDelta
from router.requests.stream import RequestStream

B = TypeVar("B", bound=GenerationBody)

_BULKY_ENTRIES = 500  # of log-probabilities: about a millisecond's work
_IDS_PER_ENTRY = 16  # as costly to write
_USUAL_OPTIONS = StreamOptions()


class ResponseEncoder(ABC, Generic[B]):
    """Formats one answer. Give it each piece once, in order."""

    whole_object: str
    chunk_object: str

    def __init__(self, body: B, model: InputProcessor, answer: RequestStream) -> None:
        self._body = body
        self._answer = answer
        self._tokenizer = model.tokenizer
        self._scores = LogprobEncoder(model.tokenizer)
        self._head = {"id": answer.record.id, "created": int(time.time()), "model": model.name}
        self._options = body.stream_options or _USUAL_OPTIONS
        self._tells_prompts = body.echo or body.return_token_ids or body.prompt_logprobs is not None
        self.may_be_bulky = self._tells_prompts or body.wanted_logprobs is not None
        self._is_plain = not (self.may_be_bulky or self._options.continuous_usage_stats)
        self._media_tokens = _media_tokens(answer.leaders[0].request.media)
        self._begun: set[ChoiceState] = set()
        self._around_text: dict[ChoiceState, tuple[bytes, bytes]] = {}

    def is_bulky(self, pieces: Iterable[OutputDelta]) -> bool:
        """Whether writing these on the event loop would hold up other streams."""
        tokens = prompt_tokens = 0
        for piece in pieces:
            tokens += len(piece.tokens)
            if self._tells_prompts and piece.choice not in self._begun:
                prompt_tokens += piece.choice.sequence.request.prompt_len
        entries = _entries(tokens, self._body.wanted_logprobs)
        return entries + _entries(prompt_tokens, self._body.wanted_prompt_logprobs) > _BULKY_ENTRIES

    def whole(
        self, pieces: Collection[OutputDelta], encoder: Callable[[Json], bytes] = encode
    ) -> bytes:
        """Takes one piece for each choice."""
        ordered = sorted(pieces, key=lambda piece: piece.choice.index)
        choices = [self._choice(piece, is_first=True) for piece in ordered]
        fields = {"object": self.whole_object, "choices": choices, "usage": self._usage()}
        fields |= self._answer.provenance(self._answer.choices)
        return encoder({**self._head, **fields, **self._preface(ordered[0].choice)})

    def chunks(
        self, pieces: Iterable[OutputDelta], encoder: Callable[[Json], bytes] = encode
    ) -> bytes:
        """Plain chunks between a choice's first and its last differ only in their text."""
        events: list[bytes] = []
        for piece in pieces:
            choice = piece.choice
            around = self._around_text.get(choice) or self._make_template(choice)
            if around and not (
                piece.finish_reason or piece.deltas or choice.sequence.weight_spans[1:]
            ):
                events.append(encode_basestring_ascii(piece.text).encode().join(around))
            else:
                events += self._lead_in(piece.choice), event(encoder(self._chunk(piece)))
        return b"".join(events)

    def ending(self) -> bytes:
        done = event(b"[DONE]")
        if not self._options.include_usage:
            return done
        fields = {"object": self.chunk_object, "choices": [], "usage": self._usage()}
        fields |= self._answer.provenance(self._answer.choices)
        return event(encode({**self._head, **fields})) + done

    @abstractmethod
    def _said(self, piece: OutputDelta, is_first: bool) -> Json:
        """The fields of a choice that differ between the routes, in a whole reply or a chunk."""

    def _lead_in(self, choice: ChoiceState) -> bytes:
        """Chunks that must come before this choice's next."""
        return b""

    def _blank(self, choice: ChoiceState) -> bytes:
        return event(encode(self._envelope(OutputDelta(choice, [], []), is_first=False)))

    def _preface(self, choice: ChoiceState) -> Json:
        """What stands beside the choices, once."""
        return {}

    def _about_prompt(self, choice: ChoiceState) -> Json:
        fields: Json = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = choice.sequence.request.token_ids
        if (top := self._body.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = self._scores.for_prompt(scored_prompt(choice), top)
        return fields

    def _chunk(self, piece: OutputDelta) -> Json:
        choice = piece.choice
        is_first = choice not in self._begun
        preface = {} if self._begun else self._preface(choice)
        self._begun.add(choice)
        return self._envelope(piece, is_first) | preface

    def _make_template(self, choice: ChoiceState) -> tuple[bytes, bytes] | None:
        """Not for the first chunk: a client is waiting for that."""
        if not self._is_plain or choice not in self._begun:
            return None
        before, _, after = self._blank(choice).rpartition(b'""')
        self._around_text[choice] = before, after
        return before, after

    def _envelope(self, piece: OutputDelta, is_first: bool) -> Json:
        chunk = {**self._head, "object": self.chunk_object}
        chunk |= self._answer.provenance([piece.choice])
        chunk["choices"] = [self._choice(piece, is_first)]
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return chunk

    def _choice(self, piece: OutputDelta, is_first: bool) -> Json:
        choice: Json = {"index": piece.choice.index, "logprobs": None}
        weight_spans = piece.choice.sequence.nonempty_weight_spans()
        if piece.finish_reason or len(weight_spans) > 1:
            choice["weight_versions"] = [
                {"version": desired_state.weights.version, "first_token": first}
                for first, desired_state, _ in weight_spans
            ]
        ids = {"token_ids": [t.id for t in piece.tokens]} if self._body.return_token_ids else {}
        return {
            **choice,
            "finish_reason": piece.finish_reason,
            **self._said(piece, is_first),
            **ids,
        }

    def _usage(self) -> Json:
        answer = self._answer
        prompt_tokens, completion_tokens = answer.record.prompt_tokens, answer.completion_tokens
        reasoning_tokens = sum(choice.reasoning_tokens for choice in answer.choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": answer.cached_tokens, **self._media_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }


def _media_tokens(media: Collection[MediaItem]) -> Json:
    return {
        "image_tokens": sum(item.end - item.start for item in media if not item.frames),
        "video_tokens": sum(item.end - item.start for item in media if item.frames),
    }


def _entries(tokens: int, top: int | None) -> int:
    return tokens // _IDS_PER_ENTRY if top is None else tokens * (top + 1)
