"""Uploads images and videos to the nodes that ask for them."""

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
    """Keeps the media files of live requests, by digest, and sends one to a node on demand."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._files: dict[bytes, bytes] = {}  # by digest
        self._references = Counter[bytes]()
        self._in_flight: dict[tuple[str, bytes], asyncio.Task[None]] = {}
        self.sent_bytes = 0

    def hold(self, files: Mapping[bytes, bytes]) -> None:
        """Keeps a request's files until `release`, since a preemption or replay may need them."""
        self._files |= files
        self._references.update(files.keys())

    def release(self, files: Mapping[bytes, bytes]) -> None:
        for digest in files:
            self._references[digest] -= 1
            if not self._references[digest]:
                del self._references[digest], self._files[digest]

    def upload(self, node: NodeInfo, digest: bytes) -> None:
        """Starts an upload if this router has the file. A node asks all routers, repeatedly."""
        key = node.incarnation, digest
        if digest in self._files and key not in self._in_flight:
            upload = MediaUpload(digest, self._files[digest])
            self._in_flight[key] = asyncio.create_task(self._send(node, upload))

    async def _send(self, node: NodeInfo, upload: MediaUpload) -> None:
        self.sent_bytes += len(upload.data)
        try:
            envelope = await asyncio.to_thread(codec.encode, [upload])
            await streams.deliver(node.address, self._credentials, node.incarnation, envelope)
        except streams.StreamClosedError as error:
            log.warning("could not upload a file to %s: %s", node.id, error)
        finally:
            del self._in_flight[node.incarnation, upload.digest]
