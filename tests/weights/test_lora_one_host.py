"""LoRA under `baton serve`, from a prefill node of two ranks to a decode node of one."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anthropic
import openai
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model_state_dict
from safetensors.numpy import load_file

from baton.client import Cluster, ClusterError
from tests.support import checkpoints
from tests.support.adapters import merged_reference, write_adapter
from tests.support.reference import Reference, random_prompts
from tests.support.rollouts import GREEDY, PROMPT, Stream
from tests.support.scrapes import scrape
from tests.support.server import Server, eventually, tokens

pytestmark = pytest.mark.weights

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
OPTIONS = {
    "a": {},
    "org/b": {"r": 8, "target_modules": ["q_proj", "down_proj"], "use_rslora": True},
    "c": {"r": 2},
}


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    found = {}
    for seed, (name, options) in enumerate(OPTIONS.items()):
        folder = write_adapter(tmp_path_factory.mktemp("adapter"), tiny_model, seed, **options)
        found[name] = SimpleNamespace(folder=folder, merged=merged_reference(tiny_model, folder))
    return found


@pytest.fixture(scope="module")
def server(tiny_model, adapters):
    flags = "--served-model-name tiny --max-num-batched-tokens 32 --prefill-tensor-parallel-size 2"
    flags += " --enable-lora --max-loras 2 --max-lora-rank 8 --lora-store-size 0.02"
    flags += " --lora-target-modules qkv_proj o_proj gate_up_proj down_proj"
    modules = " ".join(f"{name}={each.folder}" for name, each in adapters.items())
    with Server(tiny_model, f"{flags} --metrics-style vllm --lora-modules {modules}") as server:
        yield server


def assert_answers_as(server, name, reference):
    answer = server.complete(PROMPT, model=name, max_tokens=8)
    reference.assert_greedy(PROMPT, tokens(answer))
    return answer


def stored_versions(server):
    on_nodes = {node["lora"]["stored_versions"] for node in server.nodes().values()}
    return {scrape(server)("baton_lora_versions"), *on_nodes}


def test_more_adapters_than_slots_and_the_base_give_pefts_tokens(server, adapters, tiny_reference):
    references = {name: each.merged for name, each in adapters.items()} | {"tiny": tiny_reference}
    cases = [
        (name, prompt) for prompt in random_prompts([5, 40, 75], seed=1) for name in references
    ]
    with ThreadPoolExecutor(len(cases)) as pool:
        answers = list(pool.map(lambda c: server.complete(c[1], model=c[0], max_tokens=40), cases))
    for (name, prompt), answer in zip(cases, answers, strict=True):
        references[name].assert_greedy(prompt, tokens(answer))
        assert (answer["model"], "adapter_version" in answer) == (name, name != "tiny")
        assert server.attempts(answer)[0]["prefill_node"] == "prefill-0"
    assert len({tuple(tokens(answer)) for answer in answers}) == len(cases)


def test_a_cache_hit_needs_the_same_adapter(server, adapters):
    [prompt], hits = random_prompts([70], seed=2), []
    for name in ("tiny", "a", "c", "a"):
        answer = server.complete(prompt, model=name, max_tokens=8, n=2)
        hits.append(answer["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert hits == [0, 0, 0, 64]
    adapters["a"].merged.assert_greedy(prompt, tokens(answer))


def test_every_api_takes_an_adapter_and_names_its_version(server, adapters):
    client, name = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none"), "org/b"
    card = client.models.retrieve(name)
    assert [model.id for model in client.models.list()] == ["tiny", "a", "c", name]
    assert (card.parent, card.root) == ("tiny", str(adapters[name].folder))
    chat = {"model": name, "messages": [{"role": "user", "content": "Go"}], "max_tokens": 6}
    claude = anthropic.Anthropic(base_url=server.url, api_key="none")
    answers = [
        whole := client.chat.completions.create(**chat, temperature=0),
        *client.chat.completions.create(**chat, stream=True),
        response := client.responses.create(
            model=name, input="Go", max_output_tokens=6, temperature=0
        ),
        message := claude.messages.create(**chat, extra_body={"temperature": 0}),
        embedded := client.embeddings.create(model=name, input=[PROMPT]),
        # A body of this size is parsed in a sandbox process.
        client.completions.create(model=name, prompt="Go", extra_body={"padding": "x" * 100_000}),
    ]
    assert {(each.model, each.adapter_version) for each in answers} == {
        (name, card.adapter_version)
    }
    assert whole.choices[0].message.content == response.output_text == message.content[0].text
    with torch.inference_mode():
        hidden = adapters[name].merged.model.model(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    ours = torch.tensor(embedded.data[0].embedding)
    torch.testing.assert_close(ours, hidden / hidden.norm(), rtol=0, atol=1e-4)
    assert server.get(f"/requests/{whole.id}")["adapter"] == name
    assert claude.messages.count_tokens(model=name, messages=chat["messages"]).input_tokens
    for path, body in (("/tokenize", {"prompt": "Go"}), ("/detokenize", {"tokens": [1]})):
        statuses = [server.call(path, body | {"model": each})[0] for each in (name, "none")]
        assert statuses == [200, 404]


def test_the_routes_load_replace_and_unload_as_vllms_do(server, adapters):
    def load(source, **fields):
        body = {"lora_name": "new", "lora_path": str(adapters[source].folder), **fields}
        return server.call(LOAD, body)

    assert load("a") == (200, "Success: LoRA adapter 'new' added successfully.")
    assert_answers_as(server, "new", adapters["a"].merged)
    assert load("c")[0] == 400
    assert load("c", load_inplace=True, version=7, is_3d_lora_weight=False)[0] == 200
    assert assert_answers_as(server, "new", adapters["c"].merged)["adapter_version"] == "7"
    unload = {"lora_name": "new", "lora_int_id": 1}
    assert server.call(UNLOAD, unload) == (200, "Success: LoRA adapter 'new' removed successfully.")
    assert server.call(UNLOAD, unload)[0] == 404
    assert server.call("/v1/completions", {"model": "new", "prompt": "Go"})[0] == 404
    assert server.call(LOAD, {}, {"x-forwarded-for": "10.0.0.1"})[0] == 403


def test_an_adapter_that_does_not_fit_is_refused_and_changes_nothing(
    server, adapters, tiny_model, tmp_path
):
    wider = checkpoints.write_random(tmp_path / "wider", intermediate_size=256)
    large = write_adapter(tmp_path / "large", tiny_model)
    os.truncate(large / "adapter_model.safetensors", 30 << 20)
    cases = [
        (write_adapter(tmp_path / "other", wider), 400, "mlp"),
        (write_adapter(tmp_path / "high", tiny_model, r=9), 400, "rank 9; --max-lora-rank is 8"),
        (write_adapter(tmp_path / "dora", tiny_model, use_dora=True), 400, "use_dora"),
        (tiny_model, 400, "adapter_config.json"),
        (tmp_path / "absent", 404, "absent is not a folder"),
        (large, 413, "--lora-store-size"),
    ]
    for folder, expected_status, words in cases:
        body = {"lora_name": "a", "lora_path": str(folder), "load_inplace": True}
        status, answer = server.call(LOAD, body)
        assert (status, words in answer["error"]["message"]) == (expected_status, True), answer
    for name in ("tiny", "a,b", ""):
        assert server.call(LOAD, {"lora_name": name, "lora_path": "x"})[0] == 400
    for data in (b"", b"{}", b"{}" + bytes(100)):
        assert server.call("/v1/upload_lora_adapter?lora_name=x&config_bytes=2", data)[0] == 400
    assert_answers_as(server, "a", adapters["a"].merged)
    eventually(lambda: stored_versions(server) == {3})


def test_a_trainer_pushes_versions_from_memory_and_the_old_ones_are_freed(
    server, adapters, tiny_model
):
    cluster, folder = Cluster(server.url), adapters["a"].folder
    model = PeftModel.from_pretrained(Reference(tiny_model).model, folder)
    running = Stream(server, model="c", max_tokens=600).begin()
    for step in range(12):
        for name, weight in model.named_parameters():
            weight.data *= 1.05 if "lora_B" in name else 1
        cluster.load_adapter("policy", model, version=f"step-{step}")
    [sample] = cluster.generate([PROMPT], model="policy", max_tokens=8, **GREEDY)
    trained = Reference(tiny_model)
    trained.model = model
    trained.assert_greedy(PROMPT, sample.token_ids)
    assert sample.adapter_version == "step-11"
    assert server.get(f"/requests/{running.end().chunks[0]['id']}")["replays"] == 0
    eventually(lambda: stored_versions(server) == {4})

    config = json.loads((folder / "adapter_config.json").read_text())
    for arguments, reference in (
        ((load_file(folder / "adapter_model.safetensors"), config), adapters["a"].merged),
        ((get_peft_model_state_dict(model), LoraConfig.from_pretrained(folder)), trained),
        ((adapters["c"].folder,), adapters["c"].merged),
    ):
        cluster.load_adapter("policy", *arguments)
        assert_answers_as(server, "policy", reference)
    cluster.unload_adapter("policy")
    with pytest.raises(ClusterError, match="no adapter 'policy'"):
        cluster.unload_adapter("policy")
    eventually(lambda: stored_versions(server) == {3})


def test_gateways_see_the_adapters_that_run(server):
    def labels():
        [sample] = [s for s in scrape(server).samples if s.name == "vllm:lora_requests_info"]
        return sample.labels

    streams = [Stream(server, model=name, max_tokens=1500).begin() for name in ("a", "c")]
    wanted = {"max_lora": "2", "running_lora_adapters": "a,c", "waiting_lora_adapters": ""}
    eventually(lambda: labels() == wanted)
    Cluster(server.url).abort()
    assert [each.end().last["finish_reason"] for each in streams] == ["abort"] * 2
    eventually(lambda: labels() == wanted | {"running_lora_adapters": ""})


def test_adapters_outlast_a_sleep_and_a_nodes_restart(server, adapters):
    cluster = Cluster(server.url)
    assert_answers_as(server, "a", adapters["a"].merged)
    cluster.sleep()
    cluster.load_adapter("pushed", adapters["c"].folder)
    cluster.wake()
    assert_answers_as(server, "a", adapters["a"].merged)
    os.kill((old := server.nodes()["decode-0"])["pids"][0], signal.SIGKILL)
    eventually(lambda: server.nodes().get("decode-0", {}).get("pids") != old["pids"])
    assert_answers_as(server, "pushed", adapters["c"].merged)
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("flags", "words"),
    [("", "add --enable-lora"), ("--enable-lora", "cannot load the adapter 'x': /absent is not")],
)
def test_a_module_that_cannot_be_loaded_stops_the_start(tiny_model, flags, words):
    server = Server(tiny_model, f"--mixed 1 {flags} --lora-modules x=/absent")
    assert server.process.wait(120) == 1
    assert words in server.log
    assert "Traceback" not in server.log
    server.__exit__()
