"""What the responses of both generating routes share: the envelope, the usage, and fast chunks."""

import time
from abc import abstractmethod
from collections.abc import Awaitable, Collection, Iterable
from json.encoder import encode_basestring_ascii
from typing import Generic, TypeVar

from baton.core.errors import RequestError
from baton.core.request import MediaItem, Token
from router.api.json_encoding import Json, JsonEncoder, encode
from router.api.openai.encoders.logprobs import LogprobEncoder
from router.api.openai.errors import encode_error
from router.api.openai.schemas.generation import GenerationBody, StreamOptions
from router.api.sending import ResponseEncoder, ResponseWriter
from router.inputs.served_model import ServedModel
from router.outputs.choice import ChoiceState, OutputDelta
from router.requests.stream import RequestStream

B = TypeVar("B", bound=GenerationBody)

_LARGE_ENTRIES = 500  # this many log-probabilities take about a millisecond to encode
_IDS_PER_ENTRY = 16  # this many token ids take as long as one log-probability
_DEFAULT_STREAM_OPTIONS = StreamOptions()


def weights_fields(stream: RequestStream, choices: Iterable[ChoiceState]) -> dict[str, str]:
    """Returns the fields that name the weights behind these choices."""
    checkpoint_id, version = stream.weights_used(choices)
    return {"system_fingerprint": checkpoint_id, "weight_version": version}


class OpenAIEncoder(ResponseEncoder, Generic[B]):
    """Encodes OpenAI's envelope around the choices. A subclass fills in each choice."""

    document_object: str  # the `object` field of a whole response
    chunk_object: str

    @classmethod
    def send_response(
        cls, body: B, model: ServedModel, stream: RequestStream, writer: ResponseWriter
    ) -> Awaitable[None]:
        send_output = writer.send_events if body.stream else writer.send_document
        return send_output(cls(body, model, stream), stream)

    def __init__(self, body: B, model: ServedModel, stream: RequestStream) -> None:
        self._body = body
        self._model = model
        self._stream = stream
        self._logprobs = LogprobEncoder(model.tokenizer)
        self._head = {"id": stream.record.id, "created": int(time.time()), "model": model.name}
        self._options = body.stream_options or _DEFAULT_STREAM_OPTIONS
        self._has_prompt = body.echo or body.return_token_ids or body.prompt_logprobs is not None
        self.may_be_large = self._has_prompt or body.wanted_logprobs is not None
        self._is_text_only = not (self.may_be_large or self._options.continuous_usage_stats)
        self._started: set[ChoiceState] = set()  # those whose first chunk has been encoded
        self._templates: dict[ChoiceState, tuple[bytes, bytes]] = {}  # a chunk, around its text

    def is_large(self, deltas: Collection[OutputDelta]) -> bool:
        tokens = prompt_tokens = 0
        for delta in deltas:
            tokens += len(delta.tokens)
            if self._has_prompt and delta.choice not in self._started:
                prompt_tokens += delta.choice.sequence.request.prompt_len
        entries = _entries(tokens, self._body.wanted_logprobs)
        return entries + _entries(prompt_tokens, self._body.wanted_prompt_logprobs) > _LARGE_ENTRIES

    def document(self, deltas: Collection[OutputDelta], encode_json: JsonEncoder = encode) -> bytes:
        ordered = sorted(deltas, key=lambda delta: delta.choice.index)
        choices = [self._choice(delta, is_first=True) for delta in ordered]
        fields = {"object": self.document_object, "choices": choices, "usage": self._usage()}
        fields |= weights_fields(self._stream, self._stream.choices)
        return encode_json({**self._head, **fields, **self._top_level_fields(ordered[0].choice)})

    def event(self, delta: OutputDelta, encode_json: JsonEncoder = encode) -> bytes:
        """Most chunks of a choice differ only in their text, so those are made from a template."""
        template = self._templates.get(choice := delta.choice) or self._make_template(choice)
        if template and not (
            delta.finish_reason or delta.events or len(choice.sequence.weight_spans) > 1
        ):
            return encode_basestring_ascii(delta.text).encode().join(template)
        return self._events_before(choice) + _event(encode_json(self._next_chunk(delta)))

    def final_events(self) -> bytes:
        done = _event(b"[DONE]")
        if not self._options.include_usage:
            return done
        fields = {"object": self.chunk_object, "choices": [], "usage": self._usage()}
        fields |= weights_fields(self._stream, self._stream.choices)
        return _event(encode({**self._head, **fields})) + done

    def error_event(self, error: RequestError) -> bytes:
        return _event(encode_error(error))

    @abstractmethod
    def _choice_fields(self, delta: OutputDelta, is_first: bool) -> Json:
        """Returns the fields of a choice that are special to the route."""

    def _events_before(self, choice: ChoiceState) -> bytes:
        """Returns any events that must precede this choice's next chunk."""
        return b""

    def _top_level_fields(self, choice: ChoiceState) -> Json:
        """Returns the fields that appear once, beside the choices."""
        return {}

    def _empty_event(self, choice: ChoiceState) -> bytes:
        return _event(encode(self._chunk(OutputDelta(choice, [], []), is_first=False)))

    def _prompt_tokens(self, choice: ChoiceState) -> list[Token]:
        """Returns the prompt's tokens with their log-probabilities. The first has none."""
        logprobs = [None, *self._stream.prompt_logprobs(choice)]
        return list(map(Token, choice.sequence.request.token_ids, logprobs))

    def _prompt_fields(self, choice: ChoiceState) -> Json:
        fields: Json = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = choice.sequence.request.token_ids
        if (top := self._body.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = self._logprobs.for_prompt(self._prompt_tokens(choice), top)
        return fields

    def _make_template(self, choice: ChoiceState) -> tuple[bytes, bytes] | None:
        """Makes the template once the first chunk has gone, so that it does not delay that."""
        if not self._is_text_only or choice not in self._started:
            return None
        before, _, after = self._empty_event(choice).rpartition(b'""')
        self._templates[choice] = before, after
        return before, after

    def _next_chunk(self, delta: OutputDelta) -> Json:
        is_first = delta.choice not in self._started
        once = {} if self._started else self._top_level_fields(delta.choice)
        self._started.add(delta.choice)
        return self._chunk(delta, is_first) | once

    def _chunk(self, delta: OutputDelta, is_first: bool) -> Json:
        chunk = {**self._head, "object": self.chunk_object}
        chunk |= weights_fields(self._stream, [delta.choice])
        chunk["choices"] = [self._choice(delta, is_first)]
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return chunk

    def _choice(self, delta: OutputDelta, is_first: bool) -> Json:
        fields: Json = {"index": delta.choice.index, "logprobs": None}
        spans = delta.choice.sequence.nonempty_weight_spans()
        if delta.finish_reason or len(spans) > 1:
            fields["weight_versions"] = [
                {"version": span.desired_state.weights.version, "first_token": span.first_token}
                for span in spans
            ]
        fields["finish_reason"] = delta.finish_reason
        fields |= self._choice_fields(delta, is_first)
        if self._body.return_token_ids:
            fields["token_ids"] = [token.id for token in delta.tokens]
        return fields

    def _usage(self) -> Json:
        stream = self._stream
        prompt_tokens, completion_tokens = stream.record.prompt_tokens, stream.completion_tokens
        reasoning_tokens = sum(choice.reasoning_tokens for choice in stream.choices)
        media_tokens = _media_tokens(stream.leaders[0].request.media)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": stream.cached_tokens, **media_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def _media_tokens(media: Collection[MediaItem]) -> Json:
    return {
        "image_tokens": sum(item.end - item.start for item in media if not item.frames),
        "video_tokens": sum(item.end - item.start for item in media if item.frames),
    }


def _entries(tokens: int, alternatives: int | None) -> int:
    """Returns the cost of encoding these tokens, in log-probabilities."""
    return tokens // _IDS_PER_ENTRY if alternatives is None else tokens * (alternatives + 1)
