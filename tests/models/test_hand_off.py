"""Each kind of KV goes from one pool to another, by layer, through real cache messagers."""

from itertools import chain
from queue import SimpleQueue

import pytest
import torch

from baton.checkpoint.config import ModelConfig
from baton.core.kv_transfer import ChannelOpened, KVTransfer
from baton.core.node import Limits
from baton.core.settings import Device, DType, EngineSettings, LoadFormat, TransferProtocol
from baton.engine.step import NewSequence, Span, Step
from baton.kernels.kv_layout import KVCache
from baton.kv_cache.block_table import NewBlocks
from baton.models.loader import load_model
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.memory_profile import kv_layout_of
from baton.worker.model_runner import ModelRunner
from tests.support.checkpoints import write_random
from tests.support.engine import DEVICES, request
from tests.support.reference import Reference, random_prompts
from tests.support.variants import VARIANTS
from transfer import transports
from transfer.messager import CacheMessager
from transfer.pool import allocate
from transfer.transport import TransportConfig

pytestmark = pytest.mark.model

BLOCK = 8
SOURCES, TARGETS = [3, 0, 2, 1], [1, 4, 0, 5]  # the prompt's blocks, in each pool


def in_groups(blocks, groups):
    """Returns each cache group's blocks. A group has six of its own."""
    return [[6 * group + block for block in blocks] for group in range(groups)]


def updates(first, blocks_by_group):
    return tuple(NewBlocks(group, first, each) for group, each in enumerate(blocks_by_group))


def node(model, config, device, folder):
    layout = kv_layout_of(model.kv_spec, EngineSettings(block_size=BLOCK, dtype=DType.FLOAT32))
    pool = allocate(layout.pool_spec(6 * len(layout.groups)), device, folder)
    pool.data.fill_(255)  # NaNs
    limits = Limits(64, 1, 16, config.vocab_size)
    runner = ModelRunner(model, KVCache(pool.data, layout), limits, GrammarCompiler(config))
    if device is Device.CUDA:
        runner.capture_graphs()
    started = transports.start(TransferProtocol.TCP, pool, TransportConfig(device, "token"))
    return runner, CacheMessager(pool, started)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", ["qwen3", "deepseek", "gpt-oss", "gemma4-shared"])
def test_each_kind_of_cache_equals_transformers_after_a_hand_off(tmp_path, variant, device):
    family, options = VARIANTS[variant]
    config = ModelConfig.read(write_random(tmp_path, family, **options))
    model = load_model(config, LoadFormat.AUTO, 64, torch.float32, torch.device(device))
    (prefill, writer), (decode, owner) = (
        node(model, config, Device(device), tmp_path) for _ in "pd"
    )
    [prompt], news = random_prompts([27]), SimpleQueue()
    joins = (NewSequence(0, request(prompt)),)
    groups = len(owner.handle.spec.group_bytes)
    owner.allow(1, list(chain(*in_groups(TARGETS, groups))))
    writer.open("decode", owner.handle, news.put)
    assert news.get(timeout=60) == ChannelOpened("decode", "tcp")

    for first in (0, 2):
        chunk, blocks = prompt[first * BLOCK :][: 2 * BLOCK], slice(first, first + 2)
        sources, targets = in_groups(SOURCES[blocks], groups), in_groups(TARGETS[blocks], groups)
        span = Span(0, first * BLOCK, len(chunk), chunk, updates(first, sources), bool(first))
        routes = tuple(chain(*sources)), tuple(chain(*targets)), (1, 1) * groups
        hook = writer.send_blocks([KVTransfer(first, "decode", *routes, (2,) * groups)])
        [answer] = prefill.launch(Step(() if first else joins, (span,)), hook).result().tokens
        assert news.get(timeout=60).error is None
    for at in range(len(prompt), len(prompt) + 4):
        span = Span(0, at, 1, [answer[-1].id], updates(0, in_groups(TARGETS, groups)), True)
        answer += decode.launch(Step(joins, (span,))).result().tokens[0]
    writer.close("decode")
    writer.shutdown()
    owner.shutdown()

    reference, ids = Reference(tmp_path), [token.id for token in answer]
    reference.assert_greedy(prompt, ids)
    truth = reference.logprobs(prompt, ids)[range(5), ids].tolist()
    assert [token.logprobs.chosen for token in answer] == pytest.approx(truth, abs=2e-4)
