"""The OpenAI API of a real cluster, through the official client where possible."""

import json

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.checkpoint.tokenizer import Tokenizer
from tests.support.checkpoints import END
from tests.support.server import eventually, tokens

pytestmark = pytest.mark.model

HELLO = [{"role": "user", "content": "Hello"}]
LONG = {"ignore_eos": True, "return_token_ids": True}


@pytest.fixture
def client(tiny_server):
    with openai.OpenAI(base_url=f"{tiny_server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model)


def test_the_model_is_listed(client, tiny_model):
    [model] = client.models.list()
    assert (model.id, model.root, model.max_model_len) == ("tiny", str(tiny_model), 4096)
    assert client.models.retrieve("tiny") == model
    with pytest.raises(openai.NotFoundError, match="'someone/else' is not served here"):
        client.models.retrieve("someone/else")


def test_a_chat_is_the_templates_prompt_continued(client, tokenizer, tiny_reference):
    chat = client.chat.completions.create(
        model="tiny", messages=HELLO, max_tokens=12, temperature=0, extra_body=LONG
    )
    prompt = tokenizer.encode("user: Hello<end>assistant: ", add_special_tokens=False)
    [choice] = chat.choices
    tiny_reference.assert_greedy(prompt, choice.token_ids)
    assert choice.message.content == tokenizer.decode(choice.token_ids)
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    usage = chat.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (23, 12, 35)


def test_a_streamed_chat_joins_to_the_whole_one(client):
    options = {"model": "tiny", "messages": HELLO, "max_tokens": 60, "seed": 5, "extra_body": LONG}
    whole = client.chat.completions.create(**options)
    *chunks, last = client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content
    assert [t for choice in choices for t in choice.token_ids] == whole.choices[0].token_ids
    assert (choices[0].delta.role, bool(choices[0].token_ids)) == ("assistant", True)
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({chunk.id for chunk in (*chunks, last)}) == 1


def test_a_completion_takes_text_or_token_ids_streamed_or_whole(client, tokenizer):
    ids = tokenizer.encode("Once upon", add_special_tokens=True)
    options = {"model": "tiny", "temperature": 0, "extra_body": LONG}
    answers = [
        client.completions.create(prompt=prompt, **options)
        for prompt in ("Once upon", ["Once upon"], ids, [ids])
    ]
    chunks = client.completions.create(prompt=ids, stream=True, **options)
    streamed = "".join(chunk.choices[0].text for chunk in chunks)
    assert {answer.choices[0].text for answer in answers} == {streamed}
    assert answers[0].usage.completion_tokens == 16


def test_a_seed_fixes_the_answer_and_no_seed_does_not(tiny_server):
    def draw(**seed):
        return tuple(tokens(tiny_server.complete("a", temperature=1, max_tokens=20, **seed)))

    assert draw(seed=-1) == draw(seed=-1)
    assert len({draw(seed=-1), draw(seed=0), draw(), draw()}) == 4


@pytest.mark.parametrize(("option", "kept"), [({"top_k": 3}, 3), ({"top_p": 1e-6}, 1)])
def test_filters_reach_the_sampler(tiny_server, tiny_reference, option, kept):
    answer = tokens(tiny_server.complete([1, 2], temperature=2, seed=0, max_tokens=60, **option))
    logprobs = tiny_reference.logprobs([1, 2], answer)
    ranks = (logprobs > logprobs[range(60), answer][:, None]).sum(-1)
    assert set(ranks.tolist()) == set(range(kept))


def test_the_end_token_stops_an_answer_unless_it_is_ignored(tiny_server, tokenizer):
    options = {"temperature": 5, "seed": 1, "max_tokens": 2000}
    [choice] = tiny_server.complete("a", ignore_eos=False, **options)["choices"]
    options["max_tokens"] = len(choice["token_ids"]) + 3
    endless = tokens(tiny_server.complete("a", **options))
    assert len(endless) == options["max_tokens"]
    assert choice["token_ids"] == endless[: endless.index(END) + 1]
    assert (choice["finish_reason"], choice["text"]) == (
        "stop",
        tokenizer.decode(choice["token_ids"]),
    )


def test_a_stop_string_cuts_the_text_and_frees_the_node(tiny_server):
    options = {"temperature": 1, "seed": 2}
    text = tiny_server.complete("a", max_tokens=80, **options)["choices"][0]["text"]
    stop = next(text[at : at + 2] for at in range(20, 70) if text[at : at + 2].isascii())
    answer = tiny_server.complete("a", max_tokens=4000, stop=["never", stop], **options)
    [choice] = answer["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text[: text.index(stop)], "stop")
    assert answer["usage"]["completion_tokens"] == len(choice["token_ids"]) < 80
    tiny_server.wait_until_idle()


def test_logprobs_are_transformers_from_the_first_token_on(client, tokenizer, tiny_reference):
    options = {"model": "tiny", "max_tokens": 5, "seed": 0, "extra_body": LONG}
    [chat] = client.chat.completions.create(
        messages=HELLO, logprobs=True, top_logprobs=3, **options
    ).choices
    prompt = tokenizer.encode("user: Hello<end>assistant: ", add_special_tokens=False)
    [plain] = client.completions.create(prompt=prompt, logprobs=1, **options).choices

    truth = tiny_reference.logprobs(prompt, chat.token_ids)
    chosen = pytest.approx(truth[range(5), chat.token_ids].tolist(), abs=1e-4)
    assert [entry.logprob for entry in chat.logprobs.content] == chosen
    assert plain.logprobs.token_logprobs == chosen
    top = [other.logprob for entry in chat.logprobs.content for other in entry.top_logprobs]
    assert top == pytest.approx(truth.topk(3).values.flatten().tolist(), abs=1e-4)


def test_the_clients_stream_helper_gathers_each_choice_as_the_whole_reply_has_it(client):
    options = {"model": "tiny", "messages": HELLO, "n": 3, "seed": 0, "logprobs": True}
    options["extra_body"] = {"guided_regex": "é🏃[a-z]"}
    with client.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion().choices
    for choice, whole in zip(
        streamed, client.chat.completions.create(**options).choices, strict=True
    ):
        assert (choice.message.role, choice.message.content) == ("assistant", whole.message.content)
        spelled = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
        assert spelled.decode() == f"{whole.message.content}<end>"


@pytest.mark.parametrize(
    ("prompt", "text", "offsets"),
    [
        ("<end>é", "<end>é🏃a", [0, 5, 5, 6, 6, 6, 6, 7, 8]),
        ([END, 64], "a🏃a", [0, 0, 1, 1, 1, 1, 2, 3]),
    ],
)
def test_text_offsets_count_the_characters_of_the_text(tiny_server, prompt, text, offsets):
    [choice] = tiny_server.complete(
        prompt, echo=True, logprobs=0, guided_choice=["🏃a"], max_tokens=9, ignore_eos=False
    )["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == (text, offsets)


@pytest.mark.parametrize(
    "harmless",
    [
        {"stop": None, "temperature": None, "stream_options": None, "n": 1, "new": float("nan")},
        {"temperature": 1e-30, "top_k": 10**30, "top_p": 0, "seed": 2**64 - 1},
        {"stop": "", "top_k": -1, "presence_penalty": 0.0},
    ],
)
def test_odd_but_harmless_fields_are_served(tiny_server, harmless):
    assert len(tokens(tiny_server.complete("a", max_tokens=3, **harmless))) == 3


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": None}, "prompt", "required"),
        ({"prompt": [5, 272]}, "prompt", "token id 272"),
        ({"prompt": [-1]}, "prompt", "token id -1"),
        ({"prompt": [1.5]}, "prompt", "list of token ids"),
        ({"prompt": ["a"] * 2049}, "prompt", "the limit is 2,048"),
        ({"prompt": "a" * 9120}, "prompt", "prompt has 9,120 tokens; --max-model-len is 4,096"),
        ({"max_tokens": 4096}, "max_tokens", "--max-model-len is 4,096"),
        ({"prompt": "a" * 2_000_000}, "prompt", "2,000,000 characters"),
        ({"max_completion_tokens": 4096}, "max_completion_tokens", "max_completion_tokens is"),
        ({"tool_choice": "required"}, "tool_choice", "not supported"),
        ({"max_tokens": 0}, "max_tokens", "not 0"),
        ({"temperature": -1}, "temperature", "not -1"),
        ({"temperature": float("nan")}, "temperature", "finite"),
        ({"top_p": 2}, "top_p", "not 2"),
        ({"seed": 2**64}, "seed", "less than"),
        ({"stop": [""]}, "stop.0", "at least 1"),
        ({"logprobs": 21}, "logprobs", "20"),
        ({"n": 129}, "n", "128"),
        ({"prompt": ["a"] * 17, "n": 128}, "n", "the limit is 2,048"),
        ({"best_of": 2}, "best_of", "equals n"),
        ({"suffix": "b"}, "suffix", "not supported"),
        ({"stop": ["a"] * 65}, "stop", "64"),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens", "only 2"),
        ({"logit_bias": {"272": 1}}, "logit_bias", "token id 272"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1", "100"),
        ({"stop_token_ids": [-1]}, "stop_token_ids", "token id -1"),
        ({"bad_words": ["a" * 1000] * 9}, "bad_words", "the limit is 16,384"),
        ({"repetition_penalty": 0}, "repetition_penalty", "0.01"),
        ({"guided_regex": "("}, "guided_regex", "cannot be enforced"),
        ({"guided_regex": "a" * 600_000}, "guided_regex", "the limit is 524,288"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "only one"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "required"),
        ({"new": json.loads("[" * 201 + "]" * 201)}, None, "the limit is 200"),
        ({"prompt": "\ud800"}, "prompt", "lone surrogate"),
        ({"stop": ["🏃", "\udc00"]}, "stop.1", "lone surrogate"),
        ({"\ud800": "\ud800"}, "\ud800", "lone surrogate"),
        ({"guided_json": True}, "guided_json", "give an object"),
        ({"logit_bias": {"x": 1}}, "logit_bias.x", "integer"),
        ({"allowed_token_ids": []}, "allowed_token_ids", "at least 1"),
        ({"allowed_token_ids": [272]}, "allowed_token_ids", "token id 272"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "not 0"),
        ({"truncate_prompt_tokens": 1, "echo": True}, "echo", "only one"),
        ({"documents": [{"text": "a"}]}, "documents", "not supported"),
    ],
)
def test_a_bad_completion_is_a_400_that_names_the_field(tiny_server, fields, param, words):
    status, answer = tiny_server.call("/v1/completions", {"prompt": "a", "stream": True} | fields)
    assert (status, answer["error"]["param"]) == (400, param)
    assert words in answer["error"]["message"]


@pytest.mark.parametrize(
    ("length", "max_tokens"),
    [(5000, 1), (5, 4096), (70_000, 1)],
    ids=["prompt", "max_tokens", "in a worker"],
)
def test_a_request_past_the_context_has_the_error_that_agents_look_for(client, length, max_tokens):
    messages = [{"role": "user", "content": "a" * length}]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096 ") as refusal:
        client.chat.completions.create(model="tiny", messages=messages, max_tokens=max_tokens)
    assert refusal.value.code == "context_length_exceeded"


def test_a_body_may_begin_with_a_byte_order_mark(tiny_server):
    assert tiny_server.call("/tokenize", '{"prompt": "ab"}'.encode("utf-8-sig"))[1]["count"] == 2


@pytest.mark.parametrize("body", [b"", b"[1]", b"{", b"\xff", b"[" * 5000])
def test_a_body_that_is_no_json_object_is_a_400(tiny_server, body):
    assert tiny_server.call("/v1/chat/completions", body)[0] == 400


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        ([{}] * 500_000, "messages"),
        (
            [{"role": "user", "content": [{"type": "text", "text": ""}] * 1001}],
            "messages.0.content",
        ),
    ],
)
def test_a_flood_of_messages_or_parts_is_refused_unread(tiny_server, messages, param):
    status, answer = tiny_server.call("/v1/chat/completions", {"messages": messages})
    assert status == 400
    assert answer["error"]["param"].startswith(param)


def test_the_client_raises_the_matching_errors(client):
    with pytest.raises(openai.NotFoundError, match="'tiny' is"):
        client.chat.completions.create(model="gpt", messages=HELLO)
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}]
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="tiny", messages=picture)
    assert refusal.value.param == "messages.0.content.0.image_url"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("busy", "prompt"), [("prefill-0", 4000), ("decode-0", 5)])
def test_a_client_that_leaves_frees_its_blocks_on_both_nodes(tiny_server, stream, busy, prompt):
    def computed():
        return sum(node["computed_tokens"] for node in tiny_server.nodes().values())

    tiny_server.wait_until_idle()
    before = computed()
    body = {"prompt": [1] * prompt, "max_tokens": 4096 - prompt, "stream": stream, **LONG}
    connection = tiny_server.send("/v1/completions", body)
    eventually(lambda: tiny_server.nodes()[busy]["running"])
    connection.close()
    tiny_server.wait_until_idle()
    assert computed() - before < 4095


def test_the_cluster_and_a_request_can_be_looked_up(tiny_server):
    answer = tiny_server.complete("secret " * 10, max_tokens=2)
    record = tiny_server.get(f"/requests/{answer['id']}")
    [attempt] = record["attempts"]
    assert (record["state"], attempt["transport"], attempt["sent_tokens"]) == (
        "finished",
        "shm",
        70,
    )
    assert attempt["sent_bytes"] == 80 * 3 * 2 * 2 * 16 * 4  # slots, layers, heads, K and V, floats
    assert "secret" not in json.dumps(record)
    assert tiny_server.call("/requests/unknown")[0] == 404

    cluster = tiny_server.get("/cluster")
    assert (cluster["model"], cluster["state"], cluster["queued"]) == ("tiny", "serving", 0)
    assert [node["role"] for node in cluster["nodes"]] == ["decode", "prefill"]
    assert [tiny_server.call(path)[0] for path in ("/health", "/ready", "/ping")] == [200] * 3


@pytest.mark.parametrize(
    "headers",
    [{"host": "example.com"}, {"origin": "http://example.com"}, {"sec-fetch-site": "cross-site"}],
)
def test_another_site_cannot_read_operator_routes(tiny_server, headers):
    assert tiny_server.call("/cluster", headers=headers)[0] == 403


def test_metrics_count_what_happened(tiny_server):
    def scrape():
        families = text_string_to_metric_families(tiny_server.get("/metrics"))
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    tiny_server.wait_until_idle()
    before = scrape()
    tiny_server.complete([1] * 20, max_tokens=7)
    growth = {key: value - before.get(key, 0) for key, value in scrape().items()}
    assert growth["baton_requests_total", "finished"] == 1
    assert growth["baton_prompt_tokens_total",] == 20
    assert growth["baton_generation_tokens_total",] == 7
    rejected = growth["baton_node_draft_tokens_total", "decode-0", "rejected", "decode"]
    assert growth["baton_node_computed_tokens_total", "decode-0", "decode"] - rejected == 6
