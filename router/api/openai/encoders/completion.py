"""The reply of /v1/completions."""

from collections.abc import Container

from router.api.json_encoding import Json
from router.api.openai.encoders.base import ResponseEncoder
from router.api.openai.encoders.logprobs import TextOffsets, scored_prompt
from router.api.openai.schemas.generation import CompletionBody
from router.inputs.processor import InputProcessor
from router.outputs.choice import ChoiceState, OutputDelta
from router.requests.stream import RequestStream


class CompletionEncoder(ResponseEncoder[CompletionBody]):
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, model: InputProcessor, answer: RequestStream) -> None:
        super().__init__(body, model, answer)
        self._offsets: dict[ChoiceState, TextOffsets] = {}
        self._skipped: Container[int] = model.special_tokens if body.skip_special_tokens else ()

    def _said(self, piece: OutputDelta, is_first: bool) -> Json:
        body, choice = self._body, piece.choice
        echo = self._prompt_text(choice) if is_first and body.echo else None
        fields: Json = {"text": echo + piece.text if echo else piece.text}
        if body.logprobs is not None:
            fields["logprobs"] = self._logprobs(piece, body.logprobs, echo)
        if body.return_token_ids:
            fields["completion_token_ids"] = [token.id for token in piece.tokens]  # FastDeploy's
        return fields | self._about_prompt(choice) if is_first else fields

    def _logprobs(self, piece: OutputDelta, top: int, echo: str | None) -> Json:
        choice = piece.choice
        if choice not in self._offsets:
            self._offsets[choice] = TextOffsets(self._scores.spell)
        text, prompt, offsets = self._offsets[choice], [], []
        if echo is not None:
            prompt, is_verbatim = scored_prompt(choice), isinstance(self._source(choice), str)
            offsets = text.echo(prompt, echo, () if is_verbatim else self._skipped)
        offsets += text.advance(piece.tokens, self._skipped)
        return self._scores.for_completion(prompt + piece.tokens, top, offsets)

    def _source(self, choice: ChoiceState) -> str | list[int]:
        body = self._body
        return (body.prompt_token_ids or body.prompt or [])[choice.index // body.n]

    def _prompt_text(self, choice: ChoiceState) -> str:
        if isinstance(source := self._source(choice), str):
            return source
        token_ids = choice.sequence.request.token_ids
        return self._tokenizer.decode(token_ids, skip_special_tokens=self._body.skip_special_tokens)
