"""Images and video over HTTP, through the hand-off."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from baton.client import Cluster
from tests.support.multimodal import (
    PLACEHOLDER,
    VisionReference,
    data_url,
    messages,
    noise,
    saved,
    video,
    write_vision_model,
)
from tests.support.server import Server, eventually

pytestmark = pytest.mark.model

FLAGS = "--max-num-batched-tokens 40 --num-gpu-blocks-override 32"
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def reference(vision_model):
    return VisionReference(vision_model)


@pytest.fixture(scope="module")
def server(vision_model):
    with Server(vision_model, FLAGS) as server:
        yield server


def chat(server, *parts, **options):
    body = {"messages": messages(*parts), "max_tokens": 4, **GREEDY, **options}
    return server.call("/v1/chat/completions", body)


def link(kind, data, **options):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": data_url(data), **options}}


def check(reference, inputs, reply, is_greedy=True):
    status, answer = reply
    assert status == 200, answer
    for choice in answer["choices"]:
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        reference.assert_same(
            inputs, answer["prompt_token_ids"], choice["token_ids"], logprobs, is_greedy
        )
    return answer


def details(answer):
    return answer["usage"]["prompt_tokens_details"]


def uploaded_bytes(server):
    return float(
        re.search(r"^baton_media_upload_bytes_total (\S+)", server.get("/metrics"), re.M)[1]
    )


def test_the_answer_is_that_of_transformers_and_only_the_prefill_node_gets_files(server, reference):
    parts, before = ["Is ", noise(1), " like ", noise(2, 20, 90), "?"], uploaded_bytes(server)
    answer = check(reference, reference.inputs(*parts), chat(server, *parts, n=2))
    assert [attempt["prefill_node"] for attempt in server.attempts(answer)] == ["prefill-0"]
    assert uploaded_bytes(server) - before == len(saved(parts[1])) + len(saved(parts[3]))
    prompt_tokens = answer["usage"]["prompt_tokens"]
    assert details(answer)["image_tokens"] == prompt_tokens - len("Is  like ?")
    assert server.call("/tokenize", {"messages": messages(*parts)})[1]["count"] == prompt_tokens


def test_the_same_image_is_reused_and_another_behind_the_same_text_is_not(server, reference):
    def ask(image):
        parts, before = ["Sixteen letters:", image, "What is it?"], uploaded_bytes(server)
        answer = check(reference, reference.inputs(*parts), chat(server, *parts))
        return details(answer)["cached_tokens"], uploaded_bytes(server) > before

    assert [ask(noise(seed)) for seed in (3, 3, 4)] == [(0, True), (112, False), (16, True)]


def test_an_image_in_anthropics_form_gives_the_same_answer(server):
    source = {"type": "base64", "data": data_url(saved(noise(1))).partition(",")[2]}
    content = [{"type": "text", "text": "See "}, {"type": "image", "source": source}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 4, "temperature": 0}
    expected = chat(server, "See ", noise(1), ignore_eos=False)[1]
    [block] = server.call("/v1/messages", body)[1]["content"]
    assert block["text"] == expected["choices"][0]["message"]["content"]
    counted = server.call("/v1/messages/count_tokens", body)[1]
    assert counted == {"input_tokens": expected["usage"]["prompt_tokens"]}


def test_low_detail_is_one_tile(server, reference):
    reply = chat(server, link("image", saved(noise(1)), detail="low"))
    check(reference, reference.inputs(noise(1), do_image_splitting=False), reply)


def test_a_video_is_its_sampled_frames(server, reference):
    frames = [noise(seed, 32, 32) for seed in range(4)]
    parts = ["You are provided the following series of 2 frames from a 0:00:02 [H:MM:SS] video.\n"]
    parts += ["\nFrame from 00:00:", frames[1], "\nFrame from 00:01:", frames[3], "\n\n?"]
    inputs = reference.inputs(*parts, do_resize=False)
    answer = check(reference, inputs, chat(server, link("video", video(frames, 2)), "?"))
    prompt_tokens = answer["usage"]["prompt_tokens"]
    assert details(answer) == {
        "cached_tokens": 0,
        "image_tokens": 0,
        "video_tokens": prompt_tokens - 1,
    }


def test_a_file_of_more_than_grpcs_usual_limit_arrives(server, reference):
    image = noise(5, 1500, 1200)
    check(reference, reference.inputs(image), chat(server, link("image", saved(image, "BMP"))))


def test_a_preempted_choice_gets_its_image_on_the_decode_node(server, reference):
    """Each choice grows to the whole pool, and so evicts the other's end of the image."""
    image, before = noise(20), uploaded_bytes(server)
    apart = {"temperature": 1, "seed": 0, "logit_bias": {PLACEHOLDER: -100}}
    reply = chat(server, image, n=2, max_tokens=512 - 95, **apart)
    check(reference, reference.inputs(image), reply, is_greedy=False)
    assert uploaded_bytes(server) - before == 2 * len(saved(image))


def test_a_salt_keeps_tenants_from_sharing_even_the_pixels(server):
    def ask(salt):
        before = uploaded_bytes(server)
        _, answer = chat(server, "Sixteen letters:", noise(21), cache_salt=salt)
        return details(answer)["cached_tokens"], uploaded_bytes(server) > before

    assert [ask(salt) for salt in "aba"] == [(0, True), (0, True), (96, False)]


@pytest.mark.parametrize(
    ("parts", "param", "complaint"),
    [
        (["a", link("image", saved(noise(0))[:-500])], "messages.0.content.1.image_url", "broken"),
        ([link("video", b"text")], "messages.0.content.0.video_url", "not a whole MP4"),
        (
            [{"type": "image_url", "image_url": {}}],
            "messages.0.content.0.image_url.url",
            "required",
        ),
        ([{"type": "input_audio"}], "messages.0.content.0.type", "'text'"),
        ([noise(0), "<image>"], "messages", "leave that out"),
        ([noise(0)] * 7, "messages.0.content.5.image_url", "--max-model-len is 512"),
    ],
)
def test_the_router_refuses_what_is_wrong_and_names_it(server, parts, param, complaint):
    status, answer = chat(server, *parts)
    assert (status, answer["error"]["param"]) == (400, param)
    assert complaint in answer["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_video_that_only_a_node_finds_broken_fails_alone(server, stream):
    start, _, last_frame = video([noise(0)] * 2, 1).rpartition(b"IHDR")
    status, answer = chat(server, link("video", start + b"\0\0\0\0" + last_frame), stream=stream)
    assert (status, answer["error"]["param"]) == (400, "messages")
    assert "cannot be read" in answer["error"]["message"]
    server.wait_until_idle()
    assert chat(server, noise(0))[0] == 200


def test_an_image_that_only_a_node_finds_broken_is_named_among_others(server):
    data = saved(noise(0), "JPEG")
    table = data.index(b"\xff\xc4") + 5  # the first Huffman table's counts
    broken = link("image", data[:table] + b"\xff" * 16 + data[table + 16 :])
    parts = noise(1), broken, noise(2)
    status, answer = chat(server, *parts, response_format={"type": "json_object"}, ignore_eos=False)
    part = "messages.0.content.1.image_url"
    assert (status, answer["error"]["param"]) == (400, part)
    assert answer["error"]["message"].startswith(f"{part}: a file cannot be read")


def test_an_image_in_a_stored_response_is_shown_again(server):
    image, options = saved(noise(31)), {"temperature": 0, "max_output_tokens": 4}
    part = {"type": "input_image", "image_url": data_url(image)}
    turn = {"role": "user", "content": [part]}
    _, first = server.call("/v1/responses", {"input": [turn], **options})
    _, expected = chat(server, link("image", image), ignore_eos=False)
    assert first["usage"]["input_tokens"] == expected["usage"]["prompt_tokens"]
    assert first["output"][0]["content"][0]["text"] == expected["choices"][0]["message"]["content"]

    question = {"role": "user", "content": "a"}
    _, whole = server.call(
        "/v1/responses", {"input": [turn, *first["output"], question], **options}
    )
    options |= {"previous_response_id": first["id"]}
    _, continued = server.call("/v1/responses", {"input": [question], **options})
    assert continued["usage"]["input_tokens"] == whole["usage"]["input_tokens"]
    assert continued["output"][0]["content"] == whole["output"][0]["content"]


def test_a_request_is_replayed_with_its_image_when_its_prefill_node_dies(server, reference):
    """The tests after this one run without that node."""
    pids = server.nodes()["prefill-0"]["pids"]
    os.kill(pids[1], signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(chat, server, noise(30))
        eventually(lambda: server.nodes()["decode-0"]["waiting"])
        os.kill(pids[1], signal.SIGKILL)
        answer = check(reference, reference.inputs(noise(30)), reply.result())
    assert [attempt["prefill_node"] for attempt in server.attempts(answer)] == ["prefill-0", None]


def test_no_cached_image_encoding_outlives_an_update(server, reference, vision_model):
    cluster, parts = Cluster(server.url), [noise(20), "?"]
    weights = load_file(vision_model / "model.safetensors")
    cluster.update_weights({n: -w if "connector" in n else w for n, w in weights.items()})
    assert chat(server, *parts)[0] == 200
    cluster.update_weights(vision_model)
    check(reference, reference.inputs(*parts), chat(server, *parts))


def test_a_node_of_two_ranks_sees_the_same_image(vision_model, reference):
    parts = ["What is ", noise(1), "?"]
    with Server(vision_model, f"{FLAGS} --mixed 1 -tp 2", OMP_NUM_THREADS="1") as server:
        check(reference, reference.inputs(*parts), chat(server, *parts))
