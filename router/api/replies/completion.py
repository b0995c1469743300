"""The reply of /v1/completions."""

from router.answer import Answer
from router.api.bodies.generating import CompletionBody
from router.api.replies.base import Reply
from router.api.replies.encoding import Json
from router.api.replies.logprobs import scored_prompt
from router.api.served_model import ServedModel
from router.choice import Choice, Piece


class CompletionReply(Reply[CompletionBody]):
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, model: ServedModel, answer: Answer) -> None:
        super().__init__(body, model, answer)
        self._offsets: dict[Choice, int] = {}

    def _said(self, piece: Piece, is_first: bool) -> Json:
        body, choice = self._body, piece.choice
        echoes = is_first and body.echo
        fields: Json = {"text": self._prompt_text(choice) + piece.text if echoes else piece.text}
        if body.logprobs is not None:
            tokens = scored_prompt(choice) + piece.tokens if echoes else piece.tokens
            fields["logprobs"], self._offsets[choice] = self._scores.for_completion(
                tokens, body.logprobs, self._offsets.get(choice, 0)
            )
        if body.return_token_ids:
            fields["completion_token_ids"] = [token.id for token in piece.tokens]  # FastDeploy's
        return fields | self._about_prompt(choice) if is_first else fields

    def _prompt_text(self, choice: Choice) -> str:
        body = self._body
        source = (body.prompt_token_ids or body.prompt or [])[choice.index // body.n]
        if isinstance(source, str):
            return source
        return self._tokenizer.decode(source, skip_special_tokens=body.skip_special_tokens)
