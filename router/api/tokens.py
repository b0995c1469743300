"""The routes that show the tokenizer's work."""

from fastapi import APIRouter, Request, Response

from baton.core.errors import RequestError
from router.api.bodies.reading import DetokenizeBody, TokenizeBody
from router.api.intake import Intake, max_model_len
from router.api.openapi import takes
from router.api.replies.encoding import encode, encode_in_slices
from router.api.responses import json_response
from router.api.served_model import ServedModel
from router.cluster import Cluster
from router.media.attachments import Attachment


def routes(model: ServedModel, cluster: Cluster, intake: Intake) -> APIRouter:
    api = APIRouter()

    def to_tokens(body: TokenizeBody, max_len: int, attachments: list[Attachment]) -> bytes:
        model.check_name(body.model)
        if (body.prompt is None) != bool(body.messages):
            raise RequestError("give one of prompt and messages", param="prompt")
        text = model.prompter.render(body) if body.prompt is None else body.prompt
        add = not body.messages if body.add_special_tokens is None else body.add_special_tokens
        tokens = model.prompter.encode(text, "messages" if body.messages else "prompt", add)
        tokens, _ = model.attacher.place(tokens, attachments)
        spell = model.tokenizer.backend.id_to_token
        names = [spell(token_id) for token_id in tokens] if body.return_token_strs else None
        return encode_in_slices(
            {"count": len(tokens), "max_model_len": max_len, "tokens": tokens, "token_strs": names}
        )

    def to_text(body: DetokenizeBody, max_len: int) -> bytes:
        model.check_name(body.model)
        if len(body.tokens) > max_len:
            raise RequestError(
                f"tokens has {len(body.tokens):,} ids; --max-model-len is {max_len:,}",
                param="tokens",
            )
        model.prompter.check_ids(body.tokens, "tokens")
        text = model.tokenizer.decode(body.tokens, skip_special_tokens=body.skip_special_tokens)
        return encode({"prompt": text})

    @api.post("/tokenize", openapi_extra=takes(TokenizeBody))
    async def tokenize(http: Request) -> Response:
        _, data = await intake.take_conversation(
            http, TokenizeBody, to_tokens, max_model_len(cluster)
        )
        return json_response(data)

    @api.post("/detokenize", openapi_extra=takes(DetokenizeBody))
    async def detokenize(http: Request) -> Response:
        _, data = await intake.take(http, DetokenizeBody, to_text, max_model_len(cluster))
        return json_response(data)

    return api
