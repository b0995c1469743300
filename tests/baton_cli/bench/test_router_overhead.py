from types import SimpleNamespace

from baton.checkpoint.config import ModelConfig
from baton.wire.credentials import Credentials
from baton_cli.bench import streaming
from tests.support.checkpoints import VOCAB, write_shape


def test_the_router_and_the_bare_app_are_both_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "ANSWER_TOKENS", 10)
    monkeypatch.setattr(streaming, "STREAMS", 16)
    config = ModelConfig.read(write_shape(tmp_path, vocab_size=VOCAB), "{}")
    plan = SimpleNamespace(config=config, credentials=Credentials("secret", None))
    comparison = streaming.compare(plan)
    assert comparison.share > 0
    assert 1 <= comparison.tokens_per_chunk <= 10
