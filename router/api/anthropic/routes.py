"""The routes of Anthropic's protocol."""

from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response

from router.api.access import api_key_header
from router.api.anthropic.bodies import CountTokensBody, MessagesBody
from router.api.anthropic.encoder import MessageEncoder
from router.api.anthropic.errors import encode_error
from router.api.anthropic.token_limits import apply_token_limits
from router.api.openapi import describe_body
from router.api.protocol import ApiProtocol, Endpoint
from router.api.request_parser import RequestParser
from router.api.sending import json_response
from router.cluster.connection import ClusterConnection
from router.inputs.served_model import ServedModel

_PATH = "/v1/messages"


def _local_routes(
    model: ServedModel, cluster: ClusterConnection, parser: RequestParser
) -> APIRouter:
    api = APIRouter()

    @api.post(f"{_PATH}/count_tokens", openapi_extra=describe_body(CountTokensBody))
    async def count_tokens(http: Request) -> Response:
        max_model_len = cluster.require_max_model_len()
        return json_response(await parser.respond(http, CountTokensBody, max_model_len))

    return api


def _for_client(http: Request) -> Endpoint[MessagesBody]:
    user_agent = http.headers.get("user-agent", "")
    return replace(_MESSAGES, adjust=partial(apply_token_limits, user_agent=user_agent))


_MESSAGES = Endpoint(_PATH, MessagesBody, MessageEncoder.send_response, for_client=_for_client)

ANTHROPIC = ApiProtocol(
    endpoints=(_MESSAGES,),
    local_routes=_local_routes,
    local_bodies=(CountTokensBody,),
    encode_error=encode_error,
    read_key=api_key_header,
    path_prefixes=(_PATH,),
)
