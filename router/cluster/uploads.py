"""Keeps the files of live requests, and uploads one to a node that asks for it."""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping

from baton.core.messages import MediaUpload
from baton.core.node import NodeInfo
from baton.wire import codec, streams
from baton.wire.credentials import Credentials

log = logging.getLogger(__name__)


class MediaUploader:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._files: dict[bytes, bytes] = {}  # by digest
        self._holders = Counter[bytes]()
        self._under_way: dict[tuple[str, bytes], asyncio.Task[None]] = {}
        self.sent_bytes = 0

    def hold(self, files: Mapping[bytes, bytes]) -> None:
        """Until the request ends: a preemption or a replay may need them at any time."""
        self._files |= files
        self._holders.update(files.keys())

    def release(self, files: Mapping[bytes, bytes]) -> None:
        for digest in files:
            self._holders[digest] -= 1
            if not self._holders[digest]:
                del self._holders[digest], self._files[digest]

    def answer(self, node: NodeInfo, digest: bytes) -> None:
        """A node asks all its routers, and keeps asking until the file is there."""
        key = node.incarnation, digest
        if digest in self._files and key not in self._under_way:
            upload = MediaUpload(digest, self._files[digest])
            self._under_way[key] = asyncio.create_task(self._send(node, upload))

    async def _send(self, node: NodeInfo, upload: MediaUpload) -> None:
        self.sent_bytes += len(upload.data)
        try:
            envelope = await asyncio.to_thread(codec.encode, [upload])
            await streams.deliver(node.address, self._credentials, node.incarnation, envelope)
        except streams.StreamClosedError as error:
            log.warning("could not upload a file to %s: %s", node.id, error)
        finally:
            del self._under_way[node.incarnation, upload.digest]
