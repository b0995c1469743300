"""The OpenAI-compatible routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from starlette.types import Send

from router.answer import Answer, Submission
from router.api.bodies.generating import ChatBody, CompletionBody, GeneratingBody
from router.api.bodies.reading import EmbeddingBody
from router.api.intake import Intake, max_model_len
from router.api.openapi import takes
from router.api.replies.base import Reply
from router.api.replies.chat import ChatReply
from router.api.replies.completion import CompletionReply
from router.api.replies.embeddings import send_embeddings
from router.api.replies.encoding import Json
from router.api.responses import AnswerResponse, send_stream, send_whole
from router.api.served_model import ServedModel
from router.cluster import Cluster
from router.generation import Generator
from router.observer import Call

B = TypeVar("B", bound=GeneratingBody)


def routes(model: ServedModel, cluster: Cluster, generator: Generator, intake: Intake) -> APIRouter:
    api = APIRouter(prefix="/v1")
    created = int(time.time())

    def respond(
        call: Call,
        body: B,
        submission: Submission,
        kind: Callable[[B, ServedModel, Answer], Reply[B]],
    ) -> Response:
        def write(answer: Answer, send: Send) -> Awaitable[None]:
            reply = kind(body, model, answer)
            if body.stream:
                return send_stream(reply, answer, send)
            return send_whole(reply, answer, send)

        return AnswerResponse(partial(generator.generate, submission, call), write)

    @api.post("/chat/completions", openapi_extra=takes(ChatBody))
    async def chat(http: Request) -> Response:
        call = Call.of(http)
        taken = await intake.submission(http, ChatBody, max_model_len(cluster))
        return respond(call, *taken, ChatReply)

    @api.post("/completions", openapi_extra=takes(CompletionBody))
    async def complete(http: Request) -> Response:
        call = Call.of(http)
        taken = await intake.submission(http, CompletionBody, max_model_len(cluster))
        return respond(call, *taken, CompletionReply)

    @api.post("/embeddings", openapi_extra=takes(EmbeddingBody))
    async def embed(http: Request) -> Response:
        call, max_len = Call.of(http), max_model_len(cluster)
        body, submission = await intake.submission(http, EmbeddingBody, max_len)

        async def write(answer: Answer, send: Send) -> None:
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
