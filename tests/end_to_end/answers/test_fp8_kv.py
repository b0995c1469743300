"""A cluster with fp8 KV, whose pools and host tiers each hold a few prompts."""

import asyncio

import pytest

from baton.core.errors import BatonError
from baton_cli.api_client import ApiClient
from baton_cli.bench.cache import TIERS, time_tiers_ms
from baton_cli.bench.timer import ClusterTimer
from baton_cli.flags import ServerSettings
from tests.support.fp8_kv import Fp8KVReference
from tests.support.reference import random_prompts
from tests.support.server import Server, tokens

pytestmark = pytest.mark.model

FLAGS = "--kv-cache-dtype fp8 --num-gpu-blocks-override 24 --swap-space 0.001"


@pytest.fixture(scope="module")
def server(tiny_model):
    with Server(tiny_model, f"{FLAGS} --max-num-batched-tokens 32") as server:
        yield server


def test_a_hand_off_carries_the_scales_and_about_a_byte_an_element(server, tiny_model):
    [prompt], reference = random_prompts([70]), Fp8KVReference(tiny_model)
    answer = server.complete(prompt, max_tokens=12, logprobs=0)
    reference.assert_near(
        prompt, tokens(answer), answer["choices"][0]["logprobs"]["token_logprobs"]
    )
    config, [attempt] = reference.model.config, server.attempts(answer)
    rows = 80 * config.num_hidden_layers * config.num_key_value_heads * 2
    assert attempt["sent_bytes"] == rows * (config.head_dim + 2)


def test_the_benchmark_refuses_a_hit_from_the_wrong_tier(server):
    async def run():
        async with ApiClient(ServerSettings(server.url)) as client:
            timer = ClusterTimer(client, 200, 96)
            assert set(await time_tiers_ms(timer, 90, 80, runs=1)) == set(TIERS)
            with pytest.raises(BatonError, match="host figure had 16 cached tokens: 16 from the"):
                await time_tiers_ms(timer, 17, 16, runs=1)  # too short to evict each other

    asyncio.run(run())
