import sys

import pytest

from baton.core import settings
from baton.core.errors import BatonError
from baton_cli.bench import generate
from baton_cli.launch import launcher


@pytest.fixture(scope="module")
def plan(tiny_model):
    order = launcher.ServeConfig(
        str(tiny_model),
        settings.TopologySettings(),
        settings.RouterSettings(port=0),
        settings.ModelSettings(),
        settings.EngineSettings(device=settings.Device.CPU),
        settings.TransferSettings(),
        settings.TlsSettings(),
    )
    return launcher.prepare(order)


def test_both_sides_are_timed_at_each_batch_size(plan, monkeypatch):
    monkeypatch.setattr(generate, "OUTPUT_TOKENS", 4)
    comparisons = generate.compare(plan)
    assert [each.batch for each in comparisons] == [1, 16]
    assert all(each.ratio == each.transformers_s / each.baton_s > 0 for each in comparisons)


def test_without_transformers_it_says_what_to_install(plan, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(BatonError, match="pip install transformers"):
        generate.compare(plan)
