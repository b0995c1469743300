"""Steps that replay recorded CPU kernels, against steps that run the model."""

import json
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from baton.checkpoint.config import ModelConfig
from baton.core.kv import KVLayout
from baton.core.node import Limits
from baton.core.packed_ids import pack
from baton.core.request import Request, SamplingParams
from baton.core.settings import LoadFormat, Quantization
from baton.engine.step import NewSequence, Span, Step
from baton.kernels.kv_layout import KVCache
from baton.kernels.norm import add_rms_norm
from baton.kv_cache.block_table import NewBlocks
from baton.models.llama import Llama
from baton.models.loader import load_model
from baton.worker.cpu_graphs import CpuGraphs
from baton.worker.model_runner import ModelRunner
from tests.support.checkpoints import write_random

pytestmark = pytest.mark.model

BLOCK, BLOCKS_EACH = 4, 5
# The rows in each step: every size comes again, with other rows and at other positions.
STEPS = [[0, 1, 2], [0], [2], [1, 2], [2, 0, 1], [0, 1], [1], [0, 2], [1, 0, 2], [0]] * 2


class Layers(list):
    written = list.append

    def started(self):
        self.clear()


def open_model(folder, dtype=torch.float32, quantization=Quantization.NONE):
    config = ModelConfig.read(folder, "{}", quantization)
    return load_model(config, LoadFormat.AUTO, 32, dtype, torch.device("cpu"))


def decode(model, use_graphs):
    """Each step's tokens with their log-probabilities, and the layers that it reported."""
    dtype = model.output_embeddings.dtype
    layout = KVLayout.of(model.kv_spec.cache_specs, BLOCK, str(dtype)[6:], dtype.itemsize)
    cache = KVCache(torch.zeros(3 * BLOCKS_EACH * layout.block_bytes(), dtype=torch.uint8), layout)
    runner = ModelRunner(model, cache, Limits(BLOCK * BLOCKS_EACH, 3, 16, 272), None)
    if use_graphs:
        runner.use_cpu_graphs()
    params = SamplingParams(20, top_logprobs=2)
    new_sequences = tuple(NewSequence(row, Request(pack([row]), 1, params)) for row in range(3))
    lengths, results, hook = [0, 0, 0], [], Layers()
    for rows in STEPS:
        spans = []
        for row in rows:
            blocks = (NewBlocks(0, 0, list(range(row * BLOCKS_EACH, (row + 1) * BLOCKS_EACH))),)
            spans.append(Span(row, lengths[row], 1, [] if lengths[row] else [row], blocks, True))
            lengths[row] += 1
        results.append(
            (runner.launch(Step(new_sequences, tuple(spans)), hook).result(), list(hook))
        )
    return results


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "weights"),
    [("llama", "none"), ("qwen2", "none"), ("qwen3", "none"), ("qwen2", "fp8")],
)
def test_replayed_steps_equal_plain_ones_and_skip_the_model(
    tmp_path, monkeypatch, family, weights, dtype
):
    model, sizes = open_model(write_random(tmp_path, family), dtype, Quantization(weights)), []
    expected = decode(model, use_graphs=False)

    def counted(embeddings, context):
        sizes.append(len(embeddings))
        return Llama.forward(model, embeddings, context)

    monkeypatch.setattr(model, "forward", counted)
    assert decode(model, use_graphs=True) == expected
    assert sizes == [3, 1, 2]


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        ("llama", {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True}),
        ("qwen3_moe", {"quant_method": "awq", "bits": 4, "group_size": 16}),
        ("gpt_oss", {"quant_method": "mxfp4"}),
    ],
)
def test_steps_with_packed_weights_are_replayed(tmp_path, monkeypatch, family, quantization):
    overrides = json.dumps({"quantization_config": quantization})
    config = ModelConfig.read(write_random(tmp_path, family), overrides)
    model = load_model(config, LoadFormat.DUMMY, 32, torch.float32, torch.device("cpu"))
    assert any(each.dtype is torch.int32 for each in model.parameters())
    expected, forward = decode(model, use_graphs=False), Mock(wraps=model.forward)
    monkeypatch.setattr(model, "forward", forward)
    assert decode(model, use_graphs=True) == expected
    assert forward.call_count == 3


@pytest.mark.parametrize(
    "change",
    [lambda x: x.mul_(2), lambda x: x[:, list(range(x.shape[1]))[::-1]]],
    ids=["in place", "an index that copies"],
)
def test_a_model_that_computes_with_torch_is_not_replayed(tiny_model, monkeypatch, change):
    model = open_model(tiny_model)
    monkeypatch.setattr(model, "forward", lambda *given: change(Llama.forward(model, *given)))
    assert decode(model, use_graphs=True) == decode(model, use_graphs=False)


def test_a_tensor_that_is_added_to_the_context_is_refreshed_at_each_replay():
    @dataclass(frozen=True)
    class Context:
        attn_metadata: object
        added: tuple
        kv_cache: tuple = ()
        last_tokens: None = None
        on_kv_written: object = id

    calls = []

    def forward(embeddings, context):
        calls.append(context)
        return add_rms_norm(embeddings, None, context.added[0], 1e-6)

    model = SimpleNamespace(forward=forward, kv_spec=SimpleNamespace(layers=1), mtp_layer=None)
    graphs = CpuGraphs(model, persistent=())
    for _ in range(3):
        embeddings, weight = torch.randn(1, 16), torch.randn(16)
        hidden = graphs(
            embeddings, Context(SimpleNamespace(lora=None, rows=[0], chunks=()), (weight,))
        )
        torch.testing.assert_close(hidden, torch.rms_norm(embeddings, [16], weight, 1e-6))
    assert len(calls) == 1
