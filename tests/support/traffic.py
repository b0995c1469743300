"""Seeded requests of every kind, and a client that collects a streamed answer."""

import json
import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

WORDS = {"type": "string", "pattern": "^[a-z]{30,40}$"}
SCHEMA = {"type": "object", "properties": {"city": WORDS}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in ("go", "see")]
KINDS = [
    {"temperature": 0, "ignore_eos": True},
    {"ignore_eos": True, "top_p": 0.9, "frequency_penalty": 0.5},
    {"ignore_eos": True, "n": 3},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}},
    {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
]


def seeded_bodies(count, seed):
    draw = random.Random(seed)

    def body(index):
        text = "Answer well. " * draw.randrange(5) + draw.randbytes(draw.randrange(5, 100)).hex()
        return {
            "messages": [{"role": "user", "content": text}],
            "temperature": 1,
            "seed": index,
            "max_tokens": draw.randrange(120, 180),
            "stream": True,
            "return_token_ids": True,
            **KINDS[index % len(KINDS)],
        }

    return [body(index) for index in range(count)]


@dataclass
class StreamedAnswer:
    id: str
    choices: dict  # by index: its tokens, text, calls and finish reason


def stream_answer(server, body, on_chunk=lambda: None, leave_after=None):
    """Returns the whole answer, or None if it disconnected after `leave_after` chunks."""
    choices = defaultdict(lambda: {"tokens": [], "text": "", "calls": "", "end": None})
    with closing(server.send("/v1/chat/completions", body)) as connection:
        response = connection.getresponse()
        assert response.status == 200, response.read()
        for count, line in enumerate(filter(bytes.strip, response)):
            if count == leave_after:
                return None
            if line.startswith(b"data: [DONE]"):
                break
            chunk = json.loads(line.removeprefix(b"data: "))
            assert "error" not in chunk, chunk
            for choice in chunk["choices"]:
                _add(choices[choice["index"]], choice)
            on_chunk()
        else:
            raise AssertionError("the stream was cut")
    return StreamedAnswer(chunk["id"], dict(choices))


def _add(whole, part):
    whole["tokens"] += part.get("token_ids") or []
    whole["text"] += part["delta"].get("content") or ""
    for call in part["delta"].get("tool_calls") or []:
        whole["calls"] += call["function"].get("name", "") + call["function"].get("arguments", "")
    whole["end"] = part.get("finish_reason") or whole["end"]


def expected_choices(server, requests):
    """Returns the choices of each request when no fault occurs, then empties the caches."""
    with ThreadPoolExecutor(32) as clients:
        answers = [
            streamed.choices
            for streamed in clients.map(lambda b: stream_answer(server, b), requests)
        ]
    assert any(answer[0]["end"] == "tool_calls" for answer in answers)
    assert server.call("/reset_prefix_cache", {})[0] == 200
    return answers


def was_resumed(server, streamed):
    """Whether the request was replayed or moved."""
    record = server.get(f"/requests/{streamed.id}")
    return record["replays"] + record["moves"] > 0
