"""Applies `max_tokens` and `thinking.budget_tokens`, which in this protocol are only upper bounds.

Claude Code sends the values that suit Anthropic's models, whatever model is served. So a
`max_tokens` past the end of the context is no error, nor is a budget for a model that cannot think.
"""

from dataclasses import replace

from router.api.anthropic.bodies import MessagesBody
from router.inputs.prepared import PreparedRequest


def apply_token_limits(
    body: MessagesBody, prepared: PreparedRequest, max_model_len: int
) -> PreparedRequest:
    [request] = prepared.requests
    params = request.params
    # A node always samples one token. For a `max_tokens` of 0, the router drops it.
    max_tokens = max(min(body.max_tokens, max_model_len - request.prompt_len), 1)
    text_options = prepared.text_options if body.max_tokens else None
    params = replace(
        params,
        max_tokens=max_tokens,
        min_tokens=min(params.min_tokens, max_tokens),
        reasoning=params.reasoning
        and replace(params.reasoning, max_tokens=body.thinking.budget_tokens),
    )
    return replace(prepared, requests=[replace(request, params=params)], text_options=text_options)
