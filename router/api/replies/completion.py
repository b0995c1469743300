"""The reply of /v1/completions."""

from collections.abc import Container

from router.answer import Answer
from router.api.bodies.generating import CompletionBody
from router.api.replies.base import Reply
from router.api.replies.encoding import Json
from router.api.replies.logprobs import TextOffsets, scored_prompt
from router.api.served_model import ServedModel
from router.choice import Choice, Piece


class CompletionReply(Reply[CompletionBody]):
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, model: ServedModel, answer: Answer) -> None:
        super().__init__(body, model, answer)
        self._offsets: dict[Choice, TextOffsets] = {}
        self._skipped: Container[int] = model.special_tokens if body.skip_special_tokens else ()

    def _said(self, piece: Piece, is_first: bool) -> Json:
        body, choice = self._body, piece.choice
        echo = self._prompt_text(choice) if is_first and body.echo else None
        fields: Json = {"text": echo + piece.text if echo else piece.text}
        if body.logprobs is not None:
            fields["logprobs"] = self._logprobs(piece, body.logprobs, echo)
        if body.return_token_ids:
            fields["completion_token_ids"] = [token.id for token in piece.tokens]  # FastDeploy's
        return fields | self._about_prompt(choice) if is_first else fields

    def _logprobs(self, piece: Piece, top: int, echo: str | None) -> Json:
        choice = piece.choice
        if choice not in self._offsets:
            self._offsets[choice] = TextOffsets(self._scores.spell)
        text, prompt, offsets = self._offsets[choice], [], []
        if echo is not None:
            prompt, is_verbatim = scored_prompt(choice), isinstance(self._source(choice), str)
            offsets = text.echo(prompt, echo, () if is_verbatim else self._skipped)
        offsets += text.advance(piece.tokens, self._skipped)
        return self._scores.for_completion(prompt + piece.tokens, top, offsets)

    def _source(self, choice: Choice) -> str | list[int]:
        body = self._body
        return (body.prompt_token_ids or body.prompt or [])[choice.index // body.n]

    def _prompt_text(self, choice: Choice) -> str:
        if isinstance(source := self._source(choice), str):
            return source
        token_ids = choice.job.request.token_ids
        return self._tokenizer.decode(token_ids, skip_special_tokens=self._body.skip_special_tokens)
