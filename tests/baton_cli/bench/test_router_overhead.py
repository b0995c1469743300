import asyncio

import pytest

from baton.checkpoint.config import ModelConfig
from baton.wire.credentials import Credentials
from baton_cli.bench import router_overhead
from tests.support.checkpoints import VOCAB, write_shape

pytestmark = pytest.mark.model


def test_only_the_chunks_of_the_timed_rounds_count(tmp_path, monkeypatch):
    """An answer of one token is one chunk, however far the router falls behind its fake node."""
    monkeypatch.setattr(router_overhead, "OUTPUT_TOKENS", 1)
    monkeypatch.setattr(router_overhead, "STREAMS", 5)
    config = ModelConfig.read(write_shape(tmp_path, vocab_size=VOCAB), "{}")
    router, bare = asyncio.run(router_overhead.compare(config, Credentials("secret", None)))
    assert (router.chunks, bare.chunks) == (3 * 5, 3 * 5)
