"""`baton bench conversations`: the prefix hits of chats that share a system prompt."""

import asyncio
import json
import random
import time
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from baton_cli.api_client import COMPLETIONS, ApiClient, ApiError
from baton_cli.bench.harness import Report, column
from baton_cli.bench.settings import ConversationSettings
from baton_cli.flags import ServerSettings

_FIELDS = {"ignore_eos": True, "return_token_ids": True, "stream": True}


class _Turn(NamedTuple):
    """One request's token counts, and its time to the first token."""

    prompt_tokens: int
    from_prompts: int  # leading tokens that were in an earlier prompt
    from_answers: int  # the tokens after those, which were the last answer
    cached_tokens: int
    first_token_s: float


@dataclass(frozen=True)
class _Row:
    """The totals over all turns."""

    prompt_tokens: int = column("Prompt tokens", "{:,}")
    from_prompts: int = column("From earlier prompts", "{:,}")
    from_answers: int = column("From the last answer", "{:,}")
    cached_tokens: int = column("Cached", "{:,}")
    hit_share: float = column("Cached / repeated", "{:.3f}")
    computed_share: float = column("Computed / new", "{:.3f}")  # of prompts and answers together
    first_token_ms: float = column("First token p50", "{:,.1f} ms")


def run(server: ServerSettings, settings: ConversationSettings) -> Report:
    turns = asyncio.run(_play_all(server, settings))
    *counts, times_s = zip(*turns, strict=True)
    prompt_tokens, from_prompts, from_answers, cached_tokens = map(sum, counts)
    share = cached_tokens / max(from_prompts + from_answers, 1)
    tokens = prompt_tokens + len(turns) * settings.output_len
    computed_tokens = tokens - cached_tokens - len(turns)  # an answer's last token is only sampled
    computed_share = computed_tokens / (tokens - from_prompts - from_answers)
    totals = prompt_tokens, from_prompts, from_answers, cached_tokens
    row = _Row(*totals, share, computed_share, 1e3 * median(times_s))
    title = f"{settings.conversations} conversations of {settings.turns} turns, on {server.url}"
    return Report.of_rows(title, [row])


async def _play_all(server: ServerSettings, settings: ConversationSettings) -> list[_Turn]:
    system = _random_tokens(settings, settings.system_len)
    async with ApiClient(server) as client:
        model = await client.model_name()
        chats = await asyncio.gather(
            *(_play(client, model, system, settings) for _ in range(settings.conversations))
        )
    first, *others = (turn for chat in chats for turn in chat)
    return [first._replace(from_prompts=0), *others]  # one request has to compute the system prompt


async def _play(
    client: ApiClient, model: str, system: list[int], settings: ConversationSettings
) -> list[_Turn]:
    """Sends one conversation's turns, each after the answer to the one before."""
    history, from_prompts, from_answers, turns = system, len(system), 0, []
    for _ in range(settings.turns):
        prompt = history + _random_tokens(settings, settings.input_len)
        answer, cached_tokens, first_token_s = await _ask(
            client, model, prompt, settings.output_len
        )
        turns.append(_Turn(len(prompt), from_prompts, from_answers, cached_tokens, first_token_s))
        rewritten = min(settings.rewritten_len, settings.input_len)
        from_prompts, from_answers = len(prompt) - rewritten, 0 if rewritten else len(answer)
        history = prompt[:from_prompts] + answer
    return turns


async def _ask(
    client: ApiClient, model: str, prompt: list[int], max_tokens: int
) -> tuple[list[int], int, float]:
    """Returns the answer's tokens, the prompt's cached tokens, and the time to the first token."""
    body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, **_FIELDS}
    data = json.dumps(body | {"stream_options": {"include_usage": True}}).encode()
    started_s = time.perf_counter()
    chunks = list((await client.record(COMPLETIONS, data)).chunks())
    choices = (choice for _, chunk in chunks for choice in chunk.choices or ())
    if not (answer := [token for choice in choices for token in choice.token_ids or ()]):
        raise ApiError("the server returned no token ids; it must support return_token_ids")
    usage = chunks[-1][1].usage
    details = usage.prompt_tokens_details if usage else None
    return answer, (details.cached_tokens if details else None) or 0, chunks[0][0] - started_s


def _random_tokens(settings: ConversationSettings, length: int) -> list[int]:
    """They are new in each run, so that a run does not hit on the one before."""
    return random.choices(range(settings.vocab_size), k=length)
