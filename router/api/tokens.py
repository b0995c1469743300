"""The routes that show the tokenizer's work."""

from fastapi import APIRouter, Request, Response

from router.api.openai.schemas.reading import DetokenizeBody, TokenizeBody
from router.api.openapi import takes
from router.api.request_parser import RequestParser, max_model_len
from router.api.sending import json_response
from router.cluster.connection import ClusterConnection


def routes(cluster: ClusterConnection, intake: RequestParser) -> APIRouter:
    api = APIRouter()

    @api.post("/tokenize", openapi_extra=takes(TokenizeBody))
    async def tokenize(http: Request) -> Response:
        return json_response(await intake.reply(http, TokenizeBody, max_model_len(cluster)))

    @api.post("/detokenize", openapi_extra=takes(DetokenizeBody))
    async def detokenize(http: Request) -> Response:
        return json_response(await intake.reply(http, DetokenizeBody, max_model_len(cluster)))

    return api
