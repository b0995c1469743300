"""Runs the example of docs/adding-a-model.md."""

import re
from pathlib import Path

import pytest

from baton.layers import mlp
from baton.models.registry import FAMILIES
from tests.support.checkpoints import write_random
from tests.support.engine import Engine, request
from tests.support.groups import on_each_rank
from tests.support.reference import Reference, random_prompts

pytestmark = pytest.mark.model

GUIDE = Path(__file__).parents[2] / "docs" / "adding-a-model.md"


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_guides_family_equals_transformers(tmp_path, monkeypatch, ranks):
    layer_code, family_code = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    exec(layer_code, names := {"__name__": __name__})
    monkeypatch.setattr(mlp, "SquaredReluMLP", names["SquaredReluMLP"])
    exec(family_code, names)
    monkeypatch.setitem(FAMILIES, "ArceeForCausalLM", names["Arcee"])
    folder, [prompt] = write_random(tmp_path, "arcee", mlp_bias=True), random_prompts([30])

    def generate(group):
        return Engine(folder, group=group).run(request(prompt, 4))

    [answer] = on_each_rank(ranks, generate)[0] if ranks > 1 else generate(None)
    expected = Reference(folder).logprobs(prompt, answer.ids)[range(4), answer.ids].tolist()
    assert [token.logprobs.chosen for token in answer.tokens] == pytest.approx(expected, abs=2e-4)
