"""In float32, every topology gives transformers' greedy tokens.

One prefill and one decode node run the real model. The other topologies run the tiny one.
"""

import openai
import psutil
import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import REAL_MODEL
from tests.support.reference import Reference, random_prompts
from tests.support.server import Server, tokens

pytestmark = pytest.mark.model

# A step takes 64 tokens, and a pool holds 24 blocks of 16.
SMALL = "--dtype float32 --max-num-batched-tokens 64 --num-gpu-blocks-override 24"
STORY = (
    "The relay team met at dawn, when the track was still wet. Four runners, one baton, and a "
    "coach who believed that races are won in the twenty metres where it changes hands. "
) * 6
LENGTHS = 1, 15, 16, 17, 200
TOPOLOGIES = {"1+1": None, "2+2": "--prefill 2 --decode 2", "mixed": "--mixed 1 --slo tpot=50ms"}


@pytest.fixture(scope="module")
def reference():
    return Reference(REAL_MODEL)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(REAL_MODEL)


@pytest.fixture(scope="module")
def prompts(tokenizer):
    story = tokenizer.encode(STORY)
    return [story[length % 7 :][:length] for length in LENGTHS]


@pytest.fixture(scope="module")
def real_server():
    with Server(REAL_MODEL, SMALL) as server:
        yield server


@pytest.fixture(scope="module", params=TOPOLOGIES)
def case(request, tiny_model):
    """A server, prompts of `LENGTHS` for its model, and that model's reference."""
    if flags := TOPOLOGIES[request.param]:
        with Server(tiny_model, f"{SMALL} {flags}", OMP_NUM_THREADS="1") as server:
            yield server, random_prompts(LENGTHS), request.getfixturevalue("tiny_reference")
    else:
        yield tuple(map(request.getfixturevalue, ("real_server", "prompts", "reference")))


def test_prompts_sent_alone_and_all_at_once(case):
    server, prompts, reference = case
    alone = [server.complete(prompt, max_tokens=8) for prompt in prompts]
    together = server.complete_all(prompts, max_tokens=8)
    for prompt, answer in zip(prompts * 2, alone + together, strict=True):
        assert len(tokens(answer)) == 8
        reference.assert_greedy(prompt, tokens(answer))
    assert all(node["computed_tokens"] for node in server.nodes().values())
    server.wait_until_idle()


def test_a_pool_small_enough_to_force_preemption(case):
    server, prompts, reference = case
    # Each starts with up to three blocks and grows to five: a pool admits more than it can keep.
    # Drafts end some answers early, so more wait to take their place.
    crowd = prompts[1:4] * 3 * sum(node["role"] != "prefill" for node in server.nodes().values())
    answers = server.complete_all(crowd, max_tokens=60)
    assert sum(attempt["preemptions"] for a in answers for attempt in server.attempts(a)) > 0
    for prompt, answer in zip(crowd, answers, strict=True):
        assert len(tokens(answer)) == 60
        reference.assert_greedy(prompt, tokens(answer))
    server.wait_until_idle()


def test_a_chat_equals_generate_up_to_its_end_token(real_server, tokenizer, reference):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    [output] = reference.model.generate(**inputs, do_sample=False, max_new_tokens=40)
    text = tokenizer.decode(output[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    with openai.OpenAI(base_url=f"{real_server.url}/v1", api_key="none") as client:
        chat = client.chat.completions.create(model=REAL_MODEL, messages=messages, temperature=0)
    assert "Paris" in text
    assert (chat.choices[0].message.content, chat.choices[0].finish_reason) == (text, "stop")
    assert chat.usage.total_tokens == len(output)


def test_the_prompt_is_computed_elsewhere_and_sent_layer_by_layer(real_server, prompts):
    uncached = prompts[-1][:128][::-1]
    [attempt] = real_server.attempts(real_server.complete(uncached, max_tokens=3))
    assert (attempt["prefill_node"], attempt["decode_node"]) == ("prefill-0", "decode-0")
    assert (attempt["sent_tokens"], attempt["decode_computed_prompt_tokens"]) == (128, 0)
    layers = attempt["layers"]
    assert len(layers) == 30
    assert layers[0]["computed_ms"] < layers[0]["sent_ms"] < layers[-1]["computed_ms"]


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_only_ranks_load_torch(real_server):
    real_server.complete("Hello", max_tokens=2)
    processes = [psutil.Process(real_server.process.pid), *real_server.descendants()]
    with_torch = {p.pid for p in processes if any("libtorch" in m.path for m in p.memory_maps())}
    main = [each for each in processes if "baton.sandbox" not in each.cmdline()]
    assert len(main) == 6  # the launcher, the router, two fronts and two ranks
    assert with_torch == {node["pids"][1] for node in real_server.nodes().values()}
