"""The routes that load, replace and unload LoRA adapters."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse

from router.api.openapi import describe_body, describe_upload
from router.api.operator import schemas
from router.api.operator.audit import audited
from router.api.request_parser import RequestParser, parse_query
from router.control import adapter_sources
from router.control.adapter_control import AdapterControl, LoadOptions


def routes(control: AdapterControl, parser: RequestParser) -> APIRouter:
    api = APIRouter(tags=["adapters"], default_response_class=PlainTextResponse)

    async def load(http: Request, chunks: AsyncGenerator[bytes], options: LoadOptions) -> str:
        details = {"adapter": options.name, "version": options.version, "path": options.source}
        with audited(http, "the load of an adapter", **details):
            async with aclosing(chunks):
                await control.load(chunks, options)
        return _success(options.name, "added")

    @api.post("/v1/load_lora_adapter", openapi_extra=describe_body(schemas.LoadAdapterBody))
    async def load_adapter(http: Request) -> str:
        body = await parser.parse_body_or_query(http, schemas.LoadAdapterBody)
        chunks = adapter_sources.from_path(body.lora_path)
        return await load(http, chunks, body.options(body.lora_path))

    @api.post("/v1/upload_lora_adapter", openapi_extra=describe_upload(schemas.UploadAdapterQuery))
    async def upload_adapter(http: Request) -> str:
        query = parse_query(http, schemas.UploadAdapterQuery)
        chunks = adapter_sources.from_body(http.stream(), query.config_bytes)
        return await load(http, chunks, query.options())

    @api.post("/v1/unload_lora_adapter", openapi_extra=describe_body(schemas.UnloadAdapterBody))
    async def unload_adapter(http: Request) -> str:
        body = await parser.parse_body_or_query(http, schemas.UnloadAdapterBody)
        with audited(http, "the unload of an adapter", adapter=body.lora_name):
            await control.unload(body.lora_name, body.timeout_s)
        return _success(body.lora_name, "removed")

    return api


def _success(name: str, outcome: str) -> str:
    """Returns the answer in the form that vLLM's clients look for."""
    return f"Success: LoRA adapter '{name}' {outcome} successfully."
