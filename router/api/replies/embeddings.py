"""The reply of /v1/embeddings."""

import base64
import time

import numpy as np

from router.answer import Answer
from router.api.bodies.reading import EmbeddingBody
from router.api.replies.encoding import encode_in_slices


def encode_embeddings(body: EmbeddingBody, model_name: str, answer: Answer) -> bytes:
    data = [
        {
            "object": "embedding",
            "index": choice.index,
            "embedding": _vector(body, choice.job.embedding),
            "weight_version": answer.weight_version([choice]),
        }
        for choice in answer.choices
    ]
    tokens = answer.record.prompt_tokens
    head = {"id": answer.record.id, "created": int(time.time()), "model": model_name}
    head["weight_version"] = answer.weight_version(answer.choices)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return encode_in_slices({**head, "object": "list", "data": data, "usage": usage})


def _vector(body: EmbeddingBody, embedding: tuple[float, ...]) -> object:
    vector = np.array(embedding, "<f4")
    if body.normalize and (length := np.linalg.norm(vector)):
        vector /= length
    if body.encoding_format == "base64":
        return base64.b64encode(vector.tobytes()).decode()
    return vector.tolist()
