"""A real runner whose windows free their blocks, against one whose pool keeps every token.

The draft model's layers are twice the size of the model's, whose caches are therefore strided.
"""

from dataclasses import replace

import pytest

from baton.engine.speculation.speculator import Speculator
from baton.layers.attention import GroupedQueryAttention
from baton.models import base
from baton.worker.warm_up import warm_up
from tests.support.checkpoints import write_random
from tests.support.engine import DEVICES, Engine, assert_same, request, run_on_ranks
from tests.support.fakes import AlwaysDraft
from tests.support.graphs import graphs_on
from tests.support.reference import random_prompts

pytestmark = pytest.mark.model

WINDOWS = 11, None, 11  # by layer
PROMPTS = random_prompts([70, 33, 5])
REQUESTS = [
    request(PROMPTS[0], 30, temperature=50.0, seed=1),  # at which most drafts are accepted
    request(PROMPTS[0][:40] + PROMPTS[1], 12, choices=(0, 1), temperature=1.0, seed=2),
    request(PROMPTS[2], 30),
]


@pytest.fixture(scope="module", autouse=True)
def with_windows():
    plain_init = GroupedQueryAttention.__init__

    def init(self, layer_index, spec, *arguments, **options):
        spec = spec._replace(window=WINDOWS[layer_index])
        plain_init(self, layer_index, spec, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GroupedQueryAttention, "__init__", init)
        yield


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    folder = tmp_path_factory.mktemp("draft")
    return "draft_model", write_random(folder, num_hidden_layers=2, num_key_value_heads=4)


@pytest.fixture(scope="module")
def wanted(tiny_model, with_windows):
    with pytest.MonkeyPatch.context() as patch:
        plain_spec = base._cache_spec
        patch.setattr(base, "_cache_spec", lambda each: replace(plain_spec(each), window=None))
        return Engine(tiny_model).run(*REQUESTS)


@pytest.mark.parametrize("device", DEVICES)
def test_drafts_shift_each_groups_slots_in_graphs(tiny_model, draft, wanted, device):
    engine = Engine(tiny_model, device=device, draft=draft)
    assert not all(layer.is_contiguous() for layer in engine.kv)
    warm_up(engine.runner, engine._layout, engine._limits)
    with graphs_on(engine):
        speculator = Speculator(engine.speculation, 64, AlwaysDraft())
        assert_same(engine.run(*REQUESTS, cache=engine.cache(), speculator=speculator), wanted)
    assert engine.stats.accepted_tokens


@pytest.mark.parametrize("device", DEVICES)
def test_strided_blocks_come_back_from_the_host(tiny_model, draft, wanted, device):
    engine = Engine(tiny_model, device=device, draft=draft)
    cache = engine.cache(blocks=10, host_blocks=64)
    for index in (0, 1, 2, 0):
        assert_same(engine.run(REQUESTS[index], cache=cache), [wanted[index]])
    assert engine.stats.host_hit_tokens


def test_cpu_graphs_replay_with_each_groups_slots(tiny_model, wanted):
    engine = Engine(tiny_model)
    engine.runner.use_cpu_graphs()
    assert_same(engine.run(*REQUESTS), wanted)
    assert any(engine.runner._forward._graphs.values())


def test_two_ranks_keep_the_same_groups(tiny_model, draft, wanted):
    answers, _ = run_on_ranks(
        2, lambda group: Engine(tiny_model, group=group, draft=draft), lambda e: e.run(*REQUESTS)
    )
    assert_same(answers, wanted)
