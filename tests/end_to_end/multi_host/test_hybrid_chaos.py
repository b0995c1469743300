"""Kills and freezes the nodes of a recurrent model, whose states must be rebuilt or left alone."""

import pytest

from tests.support import chaos
from tests.support.hosts import MultiHostCluster, RedisServer
from tests.support.reference import Reference, random_prompts
from tests.support.server import tokens
from tests.support.variants import write_variant

pytestmark = [pytest.mark.model, pytest.mark.hybrids]

NODES = ["prefill-0", "prefill-1", "decode-0", "decode-1"]


@pytest.mark.timeout(1200)
def test_chaos_changes_no_answer_and_leaks_no_block(tmp_path):
    model = write_variant(tmp_path / "model", "qwen3.5-moe")
    with MultiHostCluster(model, RedisServer(tmp_path), tmp_path) as hosts:
        hosts.enter_context(hosts.redis)
        hosts.add_router()
        for name in NODES:
            transport = "tcp" if name == "decode-0" else "auto"
            flags = f"--grace-period 0.1 --swap-space 0.05 --cache-transfer-protocol {transport}"
            hosts.add_node(name, flags)
        hosts.routers[0].wait()
        hosts.wait_until_ready()

        [prompt] = random_prompts([70])
        Reference(model).assert_greedy(prompt, tokens(hosts.routers[0].complete(prompt)))
        waves = [
            [(chaos.kill, "decode-0"), (chaos.restart_redis, None), (chaos.freeze, "prefill-0")],
            [(chaos.terminate, "decode-1"), (chaos.kill, "prefill-1")],
            [(chaos.freeze, "decode-0"), (chaos.kill_rank, "decode-1")],
            [(chaos.drain, "decode-0"), (chaos.drain, "decode-1")],
        ]
        events = chaos.run(hosts, waves, seed=3)
        assert events["replays"] > 0
        assert events["moves"] > 0
