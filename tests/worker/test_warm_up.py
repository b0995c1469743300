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
