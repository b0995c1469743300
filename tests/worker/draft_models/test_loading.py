"""Checking, identifying and keeping a draft model's weights."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.identity import drafter_id
from baton.core.addresses import Endpoint
from baton.core.errors import BatonError
from baton.core.settings import Device, DType, EngineSettings, LoadFormat, TransferSettings
from baton.core.speculation import SpeculativeConfig
from baton.worker.builder import build_worker
from baton.worker.config import WorkerConfig
from baton.worker.weights.store import WeightStore
from baton_cli.launch.entrypoints.probe import probe_devices
from baton_cli.launch.specs import ProbeSpec
from tests.support.damage import write_nan
from tests.support.draft_models import METHODS
from tests.support.engine import DEVICES, Engine
from tests.support.groups import on_each_rank

pytestmark = pytest.mark.model


def configs(target, method, folder):
    config = replace(ModelConfig.read(target), draft_folder=folder)
    return config, SpeculativeConfig(method=method, model=str(folder))


def probe(config, speculation):
    engine = EngineSettings(dtype=DType.FLOAT32, speculative_config=speculation)
    return probe_devices(ProbeSpec(config, engine, TransferSettings()))


def with_config(folder, copy, **changes):
    path = shutil.copytree(folder, copy) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return copy


@pytest.mark.parametrize("method", METHODS)
def test_the_probe_counts_its_weights_and_its_kv(target, drafts, method):
    config, speculation = configs(target, method, drafts[method])
    with_it, without = probe(config, speculation), probe(config, None)
    model = Engine(target, draft=(method, drafts[method])).model
    assert with_it.weights_bytes - without.weights_bytes == sum(
        w.nbytes for w in model.draft_weights
    )
    layer_bytes = 4 * 2 * 16 * 16 * 4  # heads, K and V, tokens, head_dim, float32
    assert (
        with_it.block_bytes - without.block_bytes == model.draft_model.kv_spec.layers * layer_bytes
    )


@pytest.mark.parametrize(
    ("method", "changes", "words"),
    [
        ("draft_model", {"vocab_size": 300}, "vocab_size is 300, and the model's is 272"),
        ("draft_model", {"architectures": ["NovelForCausalLM"]}, "has no class of that name"),
        ("eagle3", {"hidden_size": 128}, "hidden states of size 128, and the model's have 64"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, "the model has 4"),
        ("eagle3", {"num_hidden_layers": 2}, "num_hidden_layers"),
        ("eagle3", {"norm_before_fc": True}, "norm_before_fc"),
    ],
)
def test_one_that_does_not_suit_is_refused_before_its_weights_are_read(
    target, drafts, tmp_path, method, changes, words
):
    folder = with_config(drafts[method], tmp_path / "draft", **changes)
    (folder / "model.safetensors").unlink()
    with pytest.raises(BatonError, match=f"--speculative-config: the draft model in .*{words}"):
        probe(*configs(target, method, folder))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"d2t": None}, "lacks a d2t"),
        ({"d2t": torch.full([240], 40)}, "tokens outside the model's 272"),
        ({"fc.weight": None}, "lacks 1 weights, such as fc.weight"),
        ({"mask_hidden": torch.zeros(3)}, "holds mask_hidden"),
    ],
)
def test_eagle3_weights_that_do_not_fit_are_refused(target, drafts, tmp_path, changes, words):
    path = shutil.copytree(drafts["eagle3"], tmp_path / "draft") / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()} | changes
    save_file({name: weight for name, weight in weights.items() if weight is not None}, path)
    with pytest.raises(BatonError, match=f"the draft model in .*{words}"):
        Engine(target, draft=("eagle3", path.parent))


def test_the_fingerprint_tells_draft_models_apart_by_their_contents(target, drafts, tmp_path):
    folder = drafts["draft_model"]
    same, other_config, other_weights = (
        with_config(folder, tmp_path / str(n), **changes)
        for n, changes in enumerate([{}, {"rms_norm_eps": 0.1}, {}])
    )
    write_nan(other_weights, "model.norm.weight", 0)
    first, *others = (
        drafter_id(*configs(target, "draft_model", each), LoadFormat.AUTO)
        for each in (folder, same, other_config, other_weights)
    )
    assert [each == first for each in others] == [True, False, False]


def test_ranks_with_different_draft_models_do_not_start(target, drafts, tmp_path):
    folders = drafts["eagle3"], with_config(drafts["eagle3"], tmp_path / "other", rms_norm_eps=0.1)

    def start(group):
        model, speculation = configs(target, "eagle3", folders[group.shard.rank])
        engine = EngineSettings(
            device=Device.CPU, dtype=DType.FLOAT32, speculative_config=speculation
        )
        config = WorkerConfig(
            model, LoadFormat.AUTO, engine, TransferSettings(), 0, Endpoint(), "token", tmp_path
        )
        with pytest.raises(BatonError, match="hosts have different draft models"):
            build_worker(config, group, str)

    on_each_rank(2, start)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("level", [1, 2])
def test_it_sleeps_and_wakes_with_the_model(target, drafts, device, level):
    engine = Engine(target, device=device, draft=("draft_model", drafts["draft_model"]))
    engine.runner.destroy_graphs()
    weights = engine.model.draft_weights
    before = [weight.clone() for weight in weights]
    store = WeightStore(engine.model, ModelConfig.read(target), Endpoint(), "token")
    if level == 2:
        store.invalidate()
    store.sleep()
    is_freed = level == 2 or device == "cuda"
    assert {not weight.untyped_storage().size() for weight in weights} == {is_freed}
    store.wake()
    assert all(map(torch.equal, weights, before))
