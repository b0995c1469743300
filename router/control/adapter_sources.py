"""Reads an adapter into an archive, from a folder, the model hub or the body of a request."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator

from baton.checkpoint import hub
from baton.checkpoint.adapter_archive import archive_header
from baton.checkpoint.lora import adapter_files
from baton.core.adapters import CHUNK_BYTES
from baton.core.errors import BatonError


class AdapterNotFoundError(BatonError):
    """There is no such folder, and the hub has no such adapter."""


async def from_path(path: str) -> AsyncGenerator[bytes]:
    """Yields the archive of a folder or a hub name, in chunks."""
    try:
        folder = await asyncio.to_thread(hub.fetch_adapter, path)
    except BatonError as error:
        raise AdapterNotFoundError(str(error)) from error
    try:
        config, weights = await asyncio.to_thread(adapter_files, folder)
        yield archive_header((await asyncio.to_thread(config.stat)).st_size)
        for each in (config, weights):
            with await asyncio.to_thread(each.open, "rb") as file:
                while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
                    yield chunk
    except OSError as error:
        raise BatonError(f"cannot read {error.filename or folder}: {error.strerror}") from error


async def from_body(body: AsyncIterator[bytes], config_bytes: int) -> AsyncGenerator[bytes]:
    """Yields the archive of a body that has the config and then the weights, in chunks."""
    chunk = bytearray(archive_header(config_bytes))
    async for part in body:
        chunk += part
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)
