"""A prefill and a decode node, as real processes."""

import pytest
from transformers import AutoModelForCausalLM

from baton.client import Cluster
from tests.support.checkpoints import TINY_DEEPSEEK
from tests.support.engine import DEVICES, Engine, request
from tests.support.reference import Reference, random_prompts
from tests.support.scrapes import scrape
from tests.support.server import Server, eventually, tokens

pytestmark = pytest.mark.model

FLAGS = [
    *["--max-num-batched-tokens", "32", "--max-num-seqs", "16", "--max-model-len", "256"],
    *["--num-gpu-blocks-override", "64", "--metrics-style", "vllm"],
    *["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}'],
]


@pytest.fixture(scope="module")
def folder(folders):
    return folders["deepseek_v3"]


@pytest.fixture(scope="module", params=DEVICES)
def server(request, folder):
    with Server(folder, [*FLAGS, "--prefill=1", "--decode=1", "--device", request.param]) as server:
        yield server


def drafts(server):
    """Accepted and rejected, so far."""
    server.wait_until_idle()
    now = scrape(server)
    return [now("baton_node_draft_tokens_total", outcome=each) for each in ("accepted", "rejected")]


def assert_drafts_pay(server, folder, seed):
    """On a prompt that ends at a block's border, and then on that and more, from the cache."""
    [longer], before = random_prompts([70], seed=seed), drafts(server)
    for prompt in (longer[:64], longer):
        answer = server.complete(prompt, max_tokens=40)
        Reference(folder).assert_greedy(prompt, tokens(answer))
    eventually(lambda: drafts(server)[0] > before[0] + 30, 10)
    accepted, rejected = (now - then for now, then in zip(drafts(server), before, strict=True))
    assert accepted > rejected  # without the prompt's KV, hardly any is
    return answer


def test_the_layers_kv_is_handed_off_and_its_drafts_are_accepted(server, folder):
    [attempt] = server.attempts(assert_drafts_pay(server, folder, seed=0))
    latent = TINY_DEEPSEEK["kv_lora_rank"] + TINY_DEEPSEEK["qk_rope_head_dim"]
    assert (len(attempt["layers"]), attempt["sent_bytes"]) == (3, 16 * 3 * latent * 4)


def test_sampled_choices_are_those_of_a_node_without_drafts(server, folder):
    [prompt], before = random_prompts([37], seed=1), drafts(server)
    options = {"max_tokens": 30, "temperature": 1.0, "seed": 5}
    answer = server.complete(prompt, n=3, logprobs=0, **options)
    [plain] = Engine(folder).run(request(prompt, choices=(0, 1, 2), **options))
    for index, choice in enumerate(answer["choices"]):
        assert choice["token_ids"] == [token.id for token in plain.choices[index]]
        scores = [token.logprobs.chosen for token in plain.choices[index]]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(scores, abs=2e-4)
    eventually(lambda: drafts(server)[0] > before[0] + 30, 10)


def test_the_acceptance_rate_is_a_metric(server):
    server.complete(random_prompts([20], seed=4)[0], max_tokens=20)
    eventually(lambda: drafts(server)[0], 10)
    now = scrape(server)
    accepted = now("baton_node_draft_tokens_total", outcome="accepted")
    drafted = now("baton_node_draft_tokens_total")
    assert (
        now("baton_node_draft_acceptance_ratio") == accepted / drafted
    )  # of the decode node alone
    assert now("vllm:spec_decode_num_accepted_tokens_total") == accepted
    assert now("vllm:spec_decode_num_draft_tokens_total") == drafted


def test_a_stop_string_ends_the_text_among_drafts(server):
    [prompt] = random_prompts([20], seed=2)
    text = server.complete(prompt, max_tokens=40)["choices"][0]["text"]
    stop = next(c for c in text[15:] if c.isascii() and c not in text[:15])
    [choice] = server.complete(prompt, max_tokens=40, stop=stop)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text.partition(stop)[0], "stop")


def test_drafts_outlive_a_deep_sleep_and_a_trainer_without_the_layer(server, folder):
    cluster = Cluster(server.url)
    cluster.sleep(level=2)
    cluster.wake(["weights"])
    cluster.update_weights(AutoModelForCausalLM.from_pretrained(folder).state_dict(), "1")
    cluster.wake(["kv_cache"])
    assert_drafts_pay(server, folder, seed=3)


def test_drafts_are_accepted_with_two_ranks_in_each_node(folders):
    folder, flags = folders["ernie4_5_moe"], [*FLAGS, "-tp", "2", "--enable-expert-parallel"]
    with Server(folder, flags, OMP_NUM_THREADS="1") as server:
        assert_drafts_pay(server, folder, seed=0)
