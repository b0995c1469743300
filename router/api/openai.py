"""The OpenAI-compatible routes."""

import time
from http import HTTPStatus

from fastapi import APIRouter, Request, Response

from baton.core.errors import RequestError
from router.api.bodies import ChatBody, CompletionBody
from router.api.replies import ChatReply, CompletionReply, Json
from router.api.requests import ServedModel
from router.api.responses import AnswerResponse
from router.cluster import Cluster
from router.generation import Generator
from router.text import Detokenizer, StopStrings

MAX_BODY_BYTES = 16 << 20


def routes(model: ServedModel, cluster: Cluster, generator: Generator) -> APIRouter:
    api = APIRouter(prefix="/v1")
    created = int(time.time())
    tokenizer = model.tokenizer

    def max_model_len() -> int:
        if not cluster.started.is_set():
            raise RequestError("the cluster is starting", status=HTTPStatus.SERVICE_UNAVAILABLE)
        return cluster.max_model_len

    @api.get("/models")
    async def models() -> Json:
        card = {"id": model.name, "object": "model", "created": created, "owned_by": "baton"}
        extra = {"root": model.root, "max_model_len": max_model_len()}
        return {"object": "list", "data": [card | extra]}

    @api.post("/chat/completions")
    async def chat(http: Request) -> Response:
        body = ChatBody.parse(await _read(http))
        request = await model.chat_request(body, max_model_len())
        reply = ChatReply(body, model.name, request.prompt_len, tokenizer)
        text = Detokenizer(tokenizer), StopStrings(body.stop)
        return AnswerResponse(reply, generator.generate(reply.id, request, *text))

    @api.post("/completions")
    async def complete(http: Request) -> Response:
        body = CompletionBody.parse(await _read(http))
        request = await model.completion_request(body, max_model_len())
        reply = CompletionReply(body, model.name, request.prompt_len, tokenizer)
        text = Detokenizer(tokenizer, request.token_ids), StopStrings(body.stop)
        return AnswerResponse(reply, generator.generate(reply.id, request, *text))

    return api


async def _read(http: Request) -> bytes:
    data = bytearray()
    async for part in http.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise RequestError(
                f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB", status=HTTPStatus(413)
            )
    return bytes(data)
