"""Long conversations on two prefill and two decode nodes, whose pools cannot hold them."""

import json

import pytest
from typer.testing import CliRunner

from baton_cli.main import app
from tests.support.server import Server

pytestmark = [pytest.mark.model, pytest.mark.cluster_cache]

CHATS, TURNS, SYSTEM, INPUT, OUTPUT = 6, 20, 100, 55, 12
BLOCKS, BLOCK = 384, 4


def test_nodes_compute_little_more_than_the_tokens_that_they_have_never_seen(tiny_model):
    new_tokens = SYSTEM + CHATS * TURNS * (INPUT + OUTPUT)
    assert new_tokens > 4 * BLOCKS * BLOCK
    flags = f"--prefill 2 --decode 2 --num-gpu-blocks-override {BLOCKS} --block-size {BLOCK} "
    flags += '--swap-space 0.02 --speculative-config {"method":"none"}'
    with Server(tiny_model, flags) as server:
        sizes = {"conversations": CHATS, "turns": TURNS, "system-len": SYSTEM, "vocab-size": 256}
        sizes |= {"input-len": INPUT, "output-len": OUTPUT, "url": server.url}
        words = ["bench", "conversations", "--json", *(f"--{k}={v}" for k, v in sizes.items())]
        [row] = json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)["rows"]
        server.wait_until_idle()
        computed = sum(node["computed_tokens"] for node in server.nodes().values())
        sources = server.get("/cluster")["cache"]["tokens"]
    assert computed <= 1.05 * new_tokens
    assert row["computed_share"] == pytest.approx(computed / new_tokens, abs=0.01)
    assert min(sources["device"], sources["host"], sources["peer"]) > 0
