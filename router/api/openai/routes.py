"""The OpenAI-compatible routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from starlette.types import Send

from router.api.json_encoding import Json
from router.api.openai.encoders.base import ResponseEncoder
from router.api.openai.encoders.chat import ChatEncoder
from router.api.openai.encoders.completion import CompletionEncoder
from router.api.openai.encoders.embeddings import send_embeddings
from router.api.openai.schemas.generation import ChatBody, CompletionBody, GenerationBody
from router.api.openai.schemas.reading import EmbeddingBody
from router.api.openapi import takes
from router.api.request_parser import RequestParser, max_model_len
from router.api.sending import AnswerResponse, send_stream, send_whole
from router.cluster.connection import ClusterConnection
from router.inputs.processor import InputProcessor
from router.observers.base import HttpCall
from router.requests.manager import RequestManager
from router.requests.stream import PreparedRequest, RequestStream

B = TypeVar("B", bound=GenerationBody)


def routes(
    model: InputProcessor,
    cluster: ClusterConnection,
    generator: RequestManager,
    intake: RequestParser,
) -> APIRouter:
    api = APIRouter(prefix="/v1")
    created = int(time.time())

    def respond(
        call: HttpCall,
        body: B,
        submission: PreparedRequest,
        kind: Callable[[B, InputProcessor, RequestStream], ResponseEncoder[B]],
    ) -> Response:
        def write(answer: RequestStream, send: Send) -> Awaitable[None]:
            reply = kind(body, model, answer)
            if body.stream:
                return send_stream(reply, answer, send)
            return send_whole(reply, answer, send)

        return AnswerResponse(partial(generator.generate, submission, call), write)

    @api.post("/chat/completions", openapi_extra=takes(ChatBody))
    async def chat(http: Request) -> Response:
        call = HttpCall.of(http)
        taken = await intake.submission(http, ChatBody, max_model_len(cluster))
        return respond(call, *taken, ChatEncoder)

    @api.post("/completions", openapi_extra=takes(CompletionBody))
    async def complete(http: Request) -> Response:
        call = HttpCall.of(http)
        taken = await intake.submission(http, CompletionBody, max_model_len(cluster))
        return respond(call, *taken, CompletionEncoder)

    @api.post("/embeddings", openapi_extra=takes(EmbeddingBody))
    async def embed(http: Request) -> Response:
        call, max_len = HttpCall.of(http), max_model_len(cluster)
        body, submission = await intake.submission(http, EmbeddingBody, max_len)

        async def write(answer: RequestStream, send: Send) -> None:
            await answer.whole()
            await send_embeddings(body, model.name, answer, send)

        return AnswerResponse(partial(generator.generate, submission, call), write)

    @api.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [await describe(model.name)]}

    @api.get("/models/{name:path}")
    async def describe(name: str) -> Json:
        model.check_name(name)
        card = {"id": model.name, "object": "model", "created": created, "owned_by": "baton"}
        return card | {"root": model.root, "max_model_len": max_model_len(cluster)}

    return api
