"""The OpenAI-compatible routes."""

import time
from functools import partial
from http import HTTPStatus

from fastapi import APIRouter, Request, Response

from baton.core.errors import RequestError
from router.api.intake import Intake
from router.api.replies import ChatReply, CompletionReply, Json
from router.api.requests import ServedModel
from router.api.responses import AnswerResponse
from router.cluster import Cluster
from router.generation import Generator
from router.text import StopStrings


def routes(model: ServedModel, cluster: Cluster, generator: Generator) -> APIRouter:
    api = APIRouter(prefix="/v1")
    created = int(time.time())
    tokenizer, intake = model.tokenizer, Intake()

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
        body, request = await intake.take(http, model.chat_request, max_model_len())
        reply = ChatReply(body, model.name, request.prompt_len, tokenizer)
        text = model.detokenizer(), StopStrings(body.stop)
        return AnswerResponse(reply, partial(generator.generate, reply.id, request, *text))

    @api.post("/completions")
    async def complete(http: Request) -> Response:
        body, request = await intake.take(http, model.completion_request, max_model_len())
        reply = CompletionReply(body, model.name, request.prompt_len, tokenizer)
        text = model.detokenizer(request.token_ids), StopStrings(body.stop)
        return AnswerResponse(reply, partial(generator.generate, reply.id, request, *text))

    return api
