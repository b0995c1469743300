"""Estimates the memory that an answer takes in the router, and refuses one that cannot fit.

An answer multiplies its request: each choice repeats what was asked about its prompt, and each
token can have 21 log-probabilities. The figures cover the objects and their JSON.
"""

from collections.abc import Sequence

from baton.core.errors import RequestError
from baton.core.request import Request
from router.api.openai.schemas.generation import GenerationBody
from router.requests.stream import MAX_HELD_BYTES, BufferLimit

_TOKEN_BYTES = 32
_ID_BYTES = 16  # of a prompt's token, for `return_token_ids`
_SCORED_TOKEN_BYTES = 384
_ALTERNATIVE_BYTES = 160
_ECHO_COPIES = 3  # the text, the text with the answer, and the JSON


def allowance(body: GenerationBody, requests: Sequence[Request], echo_bytes: int) -> BufferLimit:
    """What the prompts leave for the tokens. `echo_bytes` is the JSON that `echo` adds, once."""
    tokens = sum(request.prompt_len for request in requests)
    echoed_top = body.wanted_prompt_logprobs if body.echo else None
    parts = {
        "prompt_logprobs": tokens * _scores_bytes(body.prompt_logprobs),
        "echo": echo_bytes * _ECHO_COPIES + tokens * _scores_bytes(echoed_top),
        "return_token_ids": tokens * _ID_BYTES * body.return_token_ids,
    }
    token_bytes = _scores_bytes(body.wanted_logprobs) or _TOKEN_BYTES
    token_bytes += 2 * _TOKEN_BYTES * body.return_token_ids
    spare_bytes = MAX_HELD_BYTES - body.n * sum(parts.values())
    if not body.stream and not (body.stop or body.stop_token_ids) and body.ignore_eos:
        lengths = sum(request.params.max_tokens for request in requests)  # known in advance
        parts[body.length_field] = lengths * token_bytes
    if (total_bytes := body.n * sum(parts.values())) > MAX_HELD_BYTES - token_bytes:
        field = max(parts, key=parts.__getitem__)
        raise RequestError(
            f"{field}: with n={body.n} and {tokens:,} prompt tokens, the answer would take about "
            f"{total_bytes >> 20:,} MiB; the limit is {MAX_HELD_BYTES >> 20} MiB, so ask for less "
            "in each request",
            param=field,
        )
    return BufferLimit(spare_bytes // token_bytes, body.length_field)


def _scores_bytes(top: int | None) -> int:
    return 0 if top is None else _SCORED_TOKEN_BYTES + top * _ALTERNATIVE_BYTES
