"""One cluster for each vision family, in which every feature meets images and a video."""

import json
import os
import signal
from itertools import islice

import pytest
from transformers.utils import is_torchvision_available

from tests.support.hosts import with_faults
from tests.support.multimodal import messages, noise
from tests.support.reference import random_prompts
from tests.support.scrapes import scrape
from tests.support.server import Server
from tests.support.towers import TOWERS, Clip, TowerReference, write_tower

pytestmark = pytest.mark.model

CHAT = "/v1/chat/completions"
FLAGS = "--max-num-batched-tokens 24 --max-num-encoder-tokens 12 --max-model-len 400"
CACHES = "--block-size 8 --swap-space 0.05 --num-gpu-blocks-override 200"
ALLOWED = [3, 5, 8]  # with so few tokens, n-gram drafts are often right and often wrong
# A checkpoint, the ranks of the prefill and the decode node, and the transport.
CASES = [
    pytest.param("qwen3-vl", 2, 1, "shm", marks=pytest.mark.families),
    *(
        pytest.param(*case, marks=pytest.mark.hybrids)
        for case in [
            ("qwen3-vl-moe", 1, 2, "tcp"),
            ("qwen3.5", 2, 1, "shm"),
            ("qwen2.5-vl", 1, 2, "tcp"),
            ("ernie-vl", 2, 1, "shm"),
            ("gemma3-vision", 2, 1, "tcp"),
        ]
    ),
]


def chunks_of(response):
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


@pytest.mark.parametrize(("name", "prefill_ranks", "decode_ranks", "transport"), CASES)
def test_hand_offs_chunks_hits_the_host_tier_drafts_and_a_killed_node(
    tmp_path, name, prefill_ranks, decode_ranks, transport
):
    folder = write_tower(tmp_path / "model", name)
    reference = TowerReference(folder)
    flags = f"{FLAGS} {CACHES} --cache-transfer-protocol {transport}"
    flags += f" --prefill-tensor-parallel-size {prefill_ranks}"
    flags += f" --decode-tensor-parallel-size {decode_ranks}"
    options = {"temperature": 0, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
    options["logit_bias"] = dict.fromkeys(ALLOWED, 50)
    # Its frames keep their size, since torchvision scales unlike Pillow.
    clips = [Clip()] if TOWERS[name].video and is_torchvision_available() else []

    def body(parts, max_tokens):
        content = (part.part if isinstance(part, Clip) else part for part in parts)
        return {"messages": messages(*content), "max_tokens": max_tokens, **options}

    def check(parts, chunks):
        choices = [chunk["choices"][0] for chunk in chunks]
        ids = [token for each in choices for token in each["token_ids"]]
        scores = [entry["logprob"] for each in choices for entry in each["logprobs"]["content"]]
        prompt = chunks[0]["prompt_token_ids"]
        reference.assert_same(reference.inputs(*parts), prompt, ids, scores, ALLOWED)
        return ids

    with Server(folder, flags, **with_faults(tmp_path, STEP_S="0.002")) as server:

        def ask(*parts):
            """Returns how many of the prompt's tokens were cached, and how many were not."""
            status, answer = server.call(CHAT, body(parts, 24))
            assert status == 200, answer
            check(parts, [answer])
            [attempt] = server.attempts(answer)
            assert attempt["transport"] == transport
            assert attempt["decode_computed_prompt_tokens"] == 0
            cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
            return cached, answer["usage"]["prompt_tokens"] - cached

        mixed = ["Is ", noise(1, 9, 130), " in ", *clips, " or in ", noise(2, 420, 300), "?"]
        assert ask(*mixed)[0] == 0

        ends_in_image = ["Look here", noise(3, 64, 32)]
        ask(*ends_in_image)
        tags = 2 if TOWERS[name].video else 4  # the tokens after the image
        most = 16 if name == "qwen3.5" else 8  # a state is saved 8 or more tokens before the end
        assert tags < ask(*ends_in_image)[1] <= most, "the hit ends inside the image"
        assert ask("Look here", noise(4, 64, 32))[0] <= 8, "another image shares only the text"

        for prompt in random_prompts([300] * 6, seed=2):  # they fill the pool
            server.complete(prompt, max_tokens=2)
        assert ask(*ends_in_image)[1] <= most
        assert server.nodes()["prefill-0"]["host_hit_tokens"] > 0

        victim = server.nodes()["decode-0"]["pids"][1]
        stream = chunks_of(server.send(CHAT, body(mixed, 200) | {"stream": True}).getresponse())
        chunks = list(islice(stream, 12))
        os.kill(victim, signal.SIGKILL)
        chunks += stream
        assert len(check(mixed, chunks)) == 200
        assert server.get(f"/requests/{chunks[0]['id']}")["replays"] == 1
        server.wait_until_idle()
        assert scrape(server)("baton_node_draft_tokens_total", outcome="accepted") > 0
