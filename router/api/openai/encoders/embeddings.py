"""The response of /v1/embeddings."""

import asyncio
import base64
import time
from collections.abc import Iterator, Sequence

import numpy as np

from baton.core.errors import RequestError
from router.api.json_encoding import encode
from router.api.openai.schemas.embeddings import EmbeddingBody
from router.api.sending import ResponseWriter
from router.inputs.served_model import ServedModel
from router.requests.stream import RequestStream

_SEND_BYTES = 256 << 10  # this much takes a few milliseconds to encode


async def send_embeddings(
    body: EmbeddingBody, model: ServedModel, stream: RequestStream, writer: ResponseWriter
) -> None:
    """Encodes vectors only as fast as the client reads, and lets other streams run in between."""
    await stream.take_all()
    if body.dimensions and body.dimensions > (size := len(stream.choices[0].embedding)):
        reason = f"dimensions is {body.dimensions:,}; this model's embeddings have {size:,}"
        raise RequestError(reason, param="dimensions")
    headers = [(b"content-type", b"application/json")]
    await writer.send({"type": "http.response.start", "status": 200, "headers": headers})
    data = b""
    for piece in _json_pieces(body, stream.model_name(model.name), stream):
        data += piece
        if len(data) >= _SEND_BYTES:
            await writer.send({"type": "http.response.body", "body": data, "more_body": True})
            await asyncio.sleep(0)
            data = b""
    await writer.send({"type": "http.response.body", "body": data})


def _json_pieces(body: EmbeddingBody, model_name: str, stream: RequestStream) -> Iterator[bytes]:
    tokens = stream.record.prompt_tokens
    head = {"id": stream.record.id, "created": int(time.time()), "model": model_name}
    head |= stream.weights_fields(stream.choices)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    yield encode({**head, "object": "list", "usage": usage, "data": []}).removesuffix(b"]}")
    for choice in stream.choices:
        item = {
            "object": "embedding",
            "index": choice.index,
            "embedding": _vector(body, choice.embedding),
            "weight_version": stream.weights_used([choice]).version,
        }
        yield (b"," if choice.index else b"") + encode(item)
    yield b"]}"


def _vector(body: EmbeddingBody, embedding: Sequence[float]) -> object:
    vector = np.array(embedding, "<f4")[: body.dimensions]
    if body.normalize and (length := np.linalg.norm(vector)):
        vector /= length
    if body.encoding_format == "base64":
        return base64.b64encode(vector.tobytes()).decode()
    return vector.tolist()
