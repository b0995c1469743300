"""Adapters give the tokens of PEFT's merged model in a mixed batch, for every row of the table."""

import pytest

from baton.core.settings import ModelImpl, Quantization
from tests.support.adapters import (
    AdaptedEngine,
    AdaptedRow,
    merged_reference,
    write_adapter_by_stored_names,
)
from tests.support.fp8_weights import with_rounded_weights
from tests.support.graphs import graphs_on
from tests.support.groups import on_each_rank
from tests.support.reference import Reference, random_prompts
from tests.support.variants import TABLE, write_variant

pytestmark = [pytest.mark.model, pytest.mark.weights]

PROMPTS = random_prompts([3, 27])
# These differ from another row only in their RoPE or their windows.
SIMILAR = {
    *("llama-3-sharded", "llama-linear", "mistral-yarn", "mistral-window", "qwen2-window"),
    *("qwen3-moe-window", "kimi", "minimax-rotary-dim", "gpt-oss"),
}
SIMILAR |= {"qwen3.5-moe", "nemotron-h", "nemotron-h-moe", "granite4"}  # others have their blocks
EXPERTS_BY_NAME = {
    "qwen3-moe": {"target_modules": "all-linear"},
    "mixtral": {
        "target_modules": ["w1", "w2", "w3", "gate"],
        "rank_pattern": {r"experts\.1\.w3": 7},
    },
    "deepseek": {"target_modules": r".*experts\.[1-5]\.(up|down)_proj"},
    "qwen2-moe": {"target_modules": "all-linear"},
    "gemma3-vision": {"target_modules": "all-linear"},
}


@pytest.fixture(scope="module", params=[name for name in TABLE if name not in SIMILAR])
def row(request, tmp_path_factory):
    return AdaptedRow(request.param, tmp_path_factory.mktemp(request.param))


def test_chunks_beside_decodes_and_from_cpu_graphs(row):
    engine = row.engine()
    engine.runner.use_cpu_graphs()
    engine.check(PROMPTS, row.references, late=1)


def test_on_unequal_ranks(row):
    if "ranks" in row.refused:
        pytest.skip("transformers has no tensor-parallel plan for it")
    on_each_rank(3, lambda group: row.engine(group=group).check(PROMPTS[:1], row.references, 2))


@pytest.mark.parametrize(
    "name", ["deepseek", "gpt-oss", "gemma4-shared", "qwen2-moe", "nemotron-h-latent"]
)
def test_from_graphs_on_fp8_weights_and_with_expert_parallelism(name, tmp_path):
    row = AdaptedRow(name, tmp_path)
    with graphs_on(engine := row.engine()):
        engine.check(PROMPTS, row.references, 3, late=1)
    on_each_rank(
        2, lambda group: row.engine(group=group).check(PROMPTS[:1], row.references, 2), True
    )
    rounded = [with_rounded_weights(Reference(row.base)) for _ in range(3)]
    references = rounded[:1] + [
        merged_reference(row.base, *each) for each in zip(row.adapters, rounded[1:], strict=True)
    ]
    row.engine(quantization=Quantization.FP8).check(PROMPTS[1:], references, 2)


@pytest.mark.parametrize("name", ["llama", "gpt-oss", "deepseek"])
def test_a_family_s_checkpoint_through_transformers(name, tmp_path):
    row = AdaptedRow(name, tmp_path)
    row.engine(model_impl=ModelImpl.TRANSFORMERS).check(PROMPTS, row.references, 2)


@pytest.mark.parametrize("name", EXPERTS_BY_NAME)
def test_adapters_with_the_names_of_transformers_4(name, tmp_path):
    base, adapter = write_variant(tmp_path / "base", name), tmp_path / "adapter"
    references = [
        Reference(base),
        write_adapter_by_stored_names(adapter, base, **EXPERTS_BY_NAME[name]),
    ]

    def check(group):
        AdaptedEngine(base, [adapter], group=group).check(PROMPTS[1:], references, 2)

    on_each_rank(2, check, expert_parallel=True)
