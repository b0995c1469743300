"""The routes of the Responses protocol."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response

from baton.core.errors import ContextLengthError, RequestError
from router.api.access import bearer_token
from router.api.json_encoding import Json
from router.api.openai.errors import encode_error
from router.api.protocol import ApiProtocol, Endpoint
from router.api.responses.body import ResponsesBody
from router.api.responses.encoder import ResponsesEncoder, failed_stream
from router.api.responses.stored import ResponseStore
from router.api.sending import ResponseWriter, json_response
from router.inputs.served_model import ServedModel
from router.requests.stream import RequestStream
from router.store.base import RecordStore

DEFAULT_PAGE_ITEMS = 20
MAX_PAGE_ITEMS = 100


def responses_protocol(records: RecordStore, model_name: str) -> ApiProtocol:
    store = ResponseStore(records)

    def for_client(http: Request) -> Endpoint[ResponsesBody]:
        endpoint = _endpoint(store, bearer_token(http))
        if http.headers.get("originator", "").lower().startswith("codex"):
            return replace(endpoint, refusal=partial(_refusal_for_codex, model_name))
        return endpoint

    return ApiProtocol(
        endpoints=(replace(_endpoint(store, ""), for_client=for_client),),
        local_routes=lambda *_: _stored_routes(store),
        local_bodies=(),
        encode_error=encode_error,
    )


def _endpoint(store: ResponseStore, key: str) -> Endpoint[ResponsesBody]:
    """Returns the endpoint as it serves the holder of one API key."""

    async def load_history(response_id: str) -> bytes:
        stored = await store.load(key, response_id, "previous_response_id")
        return stored.input_lines + stored.output_lines

    async def send_response(
        body: ResponsesBody, model: ServedModel, stream: RequestStream, writer: ResponseWriter
    ) -> None:
        outline = body.outline()
        with store.holding(len(outline.input_lines)) as has_room:
            if not has_room:
                outline.store, outline.input_lines = False, ""
            save = partial(store.save, key) if outline.store else None
            send_output = writer.send_events if outline.stream else writer.send_document
            await send_output(ResponsesEncoder(outline, model.name, stream, save), stream)

    return Endpoint("/v1/responses", ResponsesBody, send_response, load_history=load_history)


def _refusal_for_codex(model_name: str, error: Exception) -> Response | None:
    """Codex always streams, and recognizes a full context only in a `response.failed` event."""
    if not isinstance(error, ContextLengthError):
        return None
    return Response(failed_stream(error, model_name), media_type="text/event-stream")


def _stored_routes(store: ResponseStore) -> APIRouter:
    api = APIRouter()

    @api.get("/v1/responses/{response_id}")
    async def retrieve_response(http: Request, response_id: str) -> Response:
        if http.query_params.get("stream", "false").lower() != "false":
            raise RequestError("a stored response cannot be streamed again", param="stream")
        stored = await store.load(bearer_token(http), response_id, "response_id")
        return json_response(stored.response)

    @api.delete("/v1/responses/{response_id}")
    async def delete_response(http: Request, response_id: str) -> Json:
        await store.delete(bearer_token(http), response_id, "response_id")
        return {"id": response_id, "object": "response.deleted", "deleted": True}

    @api.get("/v1/responses/{response_id}/input_items")
    async def list_input_items(http: Request, response_id: str) -> Response:
        page = _page_options(http.query_params)
        stored = await store.load(bearer_token(http), response_id, "response_id")
        return json_response(await asyncio.to_thread(stored.input_page, *page))

    return api


def _page_options(query: Mapping[str, str]) -> tuple[str | None, int, bool]:
    """Returns `after`, `limit`, and whether the newest item comes first."""
    limit, order = query.get("limit", str(DEFAULT_PAGE_ITEMS)), query.get("order", "desc")
    if not (limit.isdecimal() and len(limit) <= 3 and 1 <= int(limit) <= MAX_PAGE_ITEMS):
        reason = f"limit must be from 1 to {MAX_PAGE_ITEMS}, not {limit[:100]!r}"
        raise RequestError(reason, param="limit")
    if order not in ("asc", "desc"):
        raise RequestError(f"order must be 'asc' or 'desc', not {order[:100]!r}", param="order")
    return query.get("after"), int(limit), order == "desc"
