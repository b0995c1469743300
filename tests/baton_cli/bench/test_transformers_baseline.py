"""The comparison with transformers: which times count, and what each side is given."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.core.settings import DType, LoadFormat
from baton_cli.bench import transformers_baseline
from baton_cli.bench.transformers_baseline import GenerateBatch
from baton_cli.flags import ServerSettings
from baton_cli.planner.settings import LoadSettings
from tests.support.checkpoints import VOCAB
from tests.support.scripted_server import chunk, scripted_server, usage


class ScriptedBaseline:
    """Takes the place of the transformers process, with given times for each dtype."""

    def __init__(self):
        self.batches = []
        self.times_s = {
            DType.FLOAT32: [10, 5, 5, 5],
            DType.BFLOAT16: [19, 2, 9, 3],  # slow to warm up, then the fastest
            DType.FLOAT16: [20],  # too slow to be timed again
        }

    def send(self, batch):
        self.batches.append(batch)

    async def receive(self, _):
        return self.times_s[self.batches[-1].dtype].pop(0)


def compare(server, baseline, answered_tokens):
    for _ in range(4):
        server.answers.put([chunk("a"), chunk("b", "length"), usage(answered_tokens)])
    client = SimpleNamespace(server=ServerSettings(server.url, "model"))
    timer, work = SimpleNamespace(client=client, vocab_size=99), LoadSettings(None, 16, 2, limit=1)
    return asyncio.run(transformers_baseline.compare_on(work, timer, baseline))


def test_both_sides_get_the_same_new_prompts_and_the_fastest_warm_dtype_counts():
    baseline = ScriptedBaseline()
    with scripted_server() as server:
        result = compare(server, baseline, answered_tokens=2)
    assert (result.transformers_s, result.transformers_dtype) == (3, DType.BFLOAT16)
    sent = [server.requests.get()[1]["prompt"] for _ in range(4)]
    assert [each.prompts[0] for each in baseline.batches if each.dtype is DType.FLOAT32] == sent
    assert len(set(map(tuple, sent))) == 4


def test_a_short_answer_is_an_error_and_not_speed():
    with scripted_server() as server, pytest.raises(BatonError, match="1 of 2 tokens"):
        compare(server, ScriptedBaseline(), answered_tokens=1)


@pytest.mark.model
@pytest.mark.parametrize("load_format", [LoadFormat.AUTO, LoadFormat.DUMMY])
def test_transformers_runs_in_the_dtype_asked_for_and_ignores_eos(tiny_model, load_format):
    from baton_cli.bench.entrypoints.transformers_generate import load_baseline, time_generate_s

    config = ModelConfig.read(tiny_model, json.dumps({"eos_token_id": list(range(VOCAB))}))
    model, forward_calls = load_baseline(config, load_format, DType.BFLOAT16), []
    model.register_forward_hook(lambda *_: forward_calls.append(1))
    time_generate_s(model, GenerateBatch(DType.BFLOAT16, [[1, 2, 3]], 4))
    assert (str(model.dtype), len(forward_calls)) == ("torch.bfloat16", 1 + 4)
