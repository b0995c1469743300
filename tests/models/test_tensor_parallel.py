from itertools import product

import pytest
import torch

from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.core.settings import LoadFormat
from baton.core.shard import Shard
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.models.loader import build_on_meta, load_model
from baton.models.weight_names import weight_loaders
from tests.support.checkpoints import write_random
from tests.support.engine import DEVICES, Engine, request
from tests.support.groups import on_each_rank
from tests.support.reference import Reference, random_prompts
from tests.support.variants import VARIANTS

pytestmark = pytest.mark.model

CPU = torch.device("cpu")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("variant", "size", "expert_parallel"),
    [
        ("llama", 3, False),  # uneven heads, biases, and a vocabulary that stays whole
        ("qwen2-tied", 2, False),
        ("qwen3", 4, False),  # fewer KV heads than ranks
        ("ernie-moe", 3, False),
        ("qwen3-moe", 4, True),
        ("deepseek", 2, True),
        ("deepseek-plain", 2, False),
    ],
)
def test_a_sharded_model_equals_transformers(tmp_path, variant, size, expert_parallel, device):
    family, options = VARIANTS[variant]
    folder, prompts = write_random(tmp_path, family, **options), random_prompts([1, 30])

    def generate(group):
        engine = Engine(folder, device=device, group=group)
        return [answer.tokens for answer in engine.run(*(request(p, 4) for p in prompts))]

    first, *others = on_each_rank(size, generate, expert_parallel)
    assert others == [first] * (size - 1)
    reference = Reference(folder)
    for prompt, answer in zip(prompts, first, strict=True):
        ids = [token.id for token in answer]
        reference.assert_greedy(prompt, ids)
        truth = reference.logprobs(prompt, ids)[range(4), ids].tolist()
        assert [token.logprobs.chosen for token in answer] == pytest.approx(truth, abs=2e-4)


def test_every_query_head_has_one_rank_which_holds_its_kv_head():
    for kv_heads, readers, size in product(range(1, 10), range(1, 9), range(1, 17)):
        shards = [Shard(rank, size) for rank in range(size)]
        if size > kv_heads * readers:
            with pytest.raises(BatonError, match=f"divided among {size} ranks"):
                shards[0].heads(kv_heads * readers, kv_heads)
            continue
        held = [shard.heads(kv_heads * readers, kv_heads) for shard in shards]
        assert [head for heads in held for head in heads] == [*range(kv_heads * readers)]
        for shard, heads in zip(shards, held, strict=True):
            assert {head // readers for head in heads} == set(shard.kv_heads(kv_heads))


@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize("stacked", [False, True])
def test_every_way_of_filling_a_rank_gives_it_its_part_of_the_whole(
    tmp_path, expert_parallel, stacked
):
    family, options = VARIANTS["deepseek"]
    config = ModelConfig.read(write_random(tmp_path, family, **options))
    group = TensorParallelGroup(Shard(1, 2, expert_parallel))
    whole, dummy = (
        load_model(config, LoadFormat.DUMMY, 8, torch.float32, CPU, each) for each in (None, group)
    )
    updated = load_model(config, LoadFormat.AUTO, 8, torch.float32, CPU, group)
    sources = weight_loaders(whole, stacked)
    for name, loader in weight_loaders(updated, stacked).items():
        stored = torch.empty(loader.shape)
        for part in sources[name].parts:
            stored[part.window] = part.view
        for first in range(0, len(stored), 5):
            loader.fill(stored[first : first + 5], first)
    assert all(map(torch.equal, updated.parameters(), dummy.parameters()))
    sizes = [sum(weight.numel() for weight in each.parameters()) for each in (updated, whole)]
    assert sizes[0] < 0.6 * sizes[1]


def test_more_ranks_than_experts_are_refused(tmp_path):
    family, options = VARIANTS["qwen3-moe"]
    config = ModelConfig.read(write_random(tmp_path, family, **options | {"num_experts": 3}))
    with pytest.raises(BatonError, match="3 experts cannot be divided among 4 ranks"):
        build_on_meta(config, 8, CPU, TensorParallelGroup(Shard(0, 4, expert_parallel=True)))
