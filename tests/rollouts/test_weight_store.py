import pytest
import torch
from transformers import AutoModelForCausalLM

from baton.checkpoint.config import ModelConfig
from baton.client.tensors import send
from baton.core.addresses import Endpoint
from baton.core.errands import Conduit, Pour, Slice, TensorSpec
from baton.core.regime import Weights
from baton.core.settings import LoadFormat
from baton.engine.weights import WeightStore
from baton.models.loader import load
from tests.support.checkpoints import write_random

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


@pytest.mark.parametrize(
    ("family", "changes"), [("llama", {"tie_word_embeddings": True}), ("qwen3_moe", EXPERTS)]
)
def test_a_trainers_tied_head_and_stacked_experts_land_as_from_a_file(tmp_path, family, changes):
    config = ModelConfig.read(write_random(tmp_path, family, **changes))
    wanted, model = (
        load(config, kind, 64, torch.bfloat16, torch.device("cpu"))
        for kind in (LoadFormat.AUTO, LoadFormat.DUMMY)
    )
    store = WeightStore(model, config, Endpoint(), "")
    store.forget()

    def call(path, body):
        if path.endswith("begin"):
            store.plug([TensorSpec(**each) for each in body["tensors"]], Conduit(**body["conduit"]))
        elif path.endswith("bucket"):
            slices = [Slice(**each) for each in body["slices"]]
            store.pour(Pour(0, Weights("new"), slices, body["size_bytes"]))
        return {"id": "new", "world_size": 2}

    send(call, AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), {}, "shm", "", 20_000)
    assert store.id == "new"
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)
