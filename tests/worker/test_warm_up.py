"""The steps that a worker runs before it serves."""

import pytest

from baton.kernels.attention.cpu_backend import CpuBackend
from baton.kernels.attention.torch_backend import TorchBackend
from baton.worker import shared_prefixes
from baton.worker.warm_up import warm_up
from tests.support.engine import Engine
from tests.support.graphs import graphs_on

pytestmark = pytest.mark.model


def test_every_variant_of_decode_attention_runs_although_graphs_take_the_small_steps(
    tiny_model, monkeypatch
):
    """Each pair is a kernel that a GPU would otherwise compile while requests wait."""
    monkeypatch.setattr(shared_prefixes, "MIN_SAVED_BYTES", 1024)
    for backend in (CpuBackend, TorchBackend):
        monkeypatch.setattr(backend, "uses_shared_prefixes", True)
    engine = Engine(tiny_model, max_len=320)
    with graphs_on(engine):
        warm_up(engine.runner, engine._layout, engine._limits)
    variants = {(shape.short_span_len, shape.shares_prefixes) for shape, _ in engine.step_inputs}
    assert variants == {(1, False), (1, True), (16, False), (16, True)}


def test_every_layer_attends_from_a_chunk_although_the_last_drops_tokens(tiny_model, monkeypatch):
    """The last layer may be the only one of its kind, with a kernel of its own."""
    engine, attend, caches = Engine(tiny_model, max_len=320), CpuBackend.attend, set()

    def note_chunks(self, queries, cache, batch, *options):
        if batch.chunks:
            caches.add(cache.data_ptr())
        return attend(self, queries, cache, batch, *options)

    monkeypatch.setattr(CpuBackend, "attend", note_chunks)
    warm_up(engine.runner, engine._layout, engine._limits)
    assert caches == {layer.data_ptr() for layer in engine.kv}
