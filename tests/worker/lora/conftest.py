from types import SimpleNamespace

import pytest

from tests.support.adapters import ALL_PROJECTIONS, merged_reference, write_adapter
from tests.support.checkpoints import write_random
from tests.support.reference import Reference


@pytest.fixture(scope="package")
def tuned(tmp_path_factory):
    """A model with a tied head, two adapters, and the references of the base and of each."""
    folder = tmp_path_factory.mktemp("tuned")
    base = write_random(folder / "base", tie_word_embeddings=True)
    everything = [*ALL_PROJECTIONS, "embed_tokens", "lm_head"]
    patterns = {
        "rank_pattern": {"v_proj": 16, r"^model\.layers\.2\.mlp.*": 1},
        "alpha_pattern": {"up_proj": 2},
    }
    adapters = [
        write_adapter(folder / "wide", base, target_modules=everything, **patterns),
        write_adapter(
            folder / "narrow",
            base,
            1,
            target_modules=["k_proj", "up_proj", "down_proj"],
            layers_to_transform=[0, 2],
            use_rslora=True,
        ),
    ]
    references = [Reference(base), *(merged_reference(base, each) for each in adapters)]
    return SimpleNamespace(base=base, adapters=adapters, references=references)
