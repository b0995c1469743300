"""Downloads, against a small stand-in for the hub."""

import hashlib
import json
import shutil
import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from tests.support.checkpoints import write_random
from tests.support.server import Server, environment

pytestmark = pytest.mark.model

COMMIT = "c" * 40
FETCH = """
import sys
from baton.checkpoint import hub
from baton.core.errors import BatonError
try:
    folder = hub.fetch_metadata(*sys.argv[1:])
    hub.fetch_weights(sys.argv[1], folder)
    print(*sorted(path.name for path in folder.iterdir()))
except BatonError as error:
    print(error)
"""
# The hub client would try again for many seconds.
IMPATIENT = "import time; time.sleep = lambda seconds: None\n" + FETCH
DOWNLOAD = "import sys, huggingface_hub; huggingface_hub.snapshot_download(sys.argv[1])"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _, model, _, revision, name = self.path.split("/", 5)
        if status := self.server.faults.get(name):
            return self.answer(status, 0)
        path = self.server.folder / name
        has_token = self.headers["authorization"] == "Bearer hf_token"
        if model == "gated" and not has_token:
            return self.refuse(401, "GatedRepo")
        if model == "unknown":
            return self.refuse(404, "RepoNotFound")
        if revision not in ("main", COMMIT):
            return self.refuse(404, "RevisionNotFound")
        if model == "mirrored" and not path.exists():
            return self.answer(404, 0)
        if not path.exists() or (model == "pickled" and "safetensors" in name):
            return self.refuse(404, "EntryNotFound")
        data = path.read_bytes()
        self.answer(200, len(data), ETag=hashlib.sha1(data).hexdigest())
        return data

    def do_GET(self):
        if "/tree/" in self.path:
            paths = self.server.folder.iterdir()
            self.send_json([{"type": "file", "path": p.name, "size": 1, "oid": "0"} for p in paths])
        elif self.path.startswith("/api/models/"):
            self.send_json({"id": "org/open", "sha": COMMIT})
        elif "/resolve/" not in self.path:
            self.answer(404, 0)
        elif data := self.do_HEAD():
            self.server.downloads.append(self.path.rpartition("/")[2])
            self.wfile.write(data)

    def send_json(self, value):
        data = json.dumps(value).encode()
        self.answer(200, len(data))
        self.wfile.write(data)

    def refuse(self, status, code):
        self.answer(status, 0, **{"X-Error-Code": code})

    def answer(self, status, length, **headers):
        self.send_response(status)
        for name, value in {"X-Repo-Commit": COMMIT, "Content-Length": length, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = write_random(tmp_path_factory.mktemp("sharded"), shard_size="300KB")
    (folder / "pytorch_model.bin").write_text("a pickle")
    return folder


@pytest.fixture
def hub(sharded):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.downloads, server.faults = sharded, [], {}
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    def run(model, revision="main", script=FETCH, **variables):
        clean = {name: value for name, value in environment().items() if not name.startswith("HF_")}
        ours = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        command = [sys.executable, "-c", script, model, revision]
        return subprocess.check_output(command, env=clean | ours | variables, text=True)

    return run


def test_a_model_is_downloaded_once_without_pickles_and_then_works_offline(hub, fetch, sharded):
    wanted = sorted(path.name for path in sharded.iterdir() if path.suffix != ".bin")
    assert fetch("org/open").split() == wanted
    assert fetch("org/open").split() == wanted
    assert fetch("org/open", HF_HUB_OFFLINE="1").split() == wanted
    assert sorted(hub.downloads) == wanted


def test_an_adapter_is_downloaded_without_its_other_files(hub, fetch, tmp_path):
    hub.folder = tmp_path / "published"
    hub.folder.mkdir()
    wanted = ["adapter_config.json", "adapter_model.safetensors"]
    for name in (*wanted, "adapter_model.bin", "optimizer.pt"):
        (hub.folder / name).write_text(name)
    script = FETCH.replace("fetch_metadata(*sys.argv[1:])", "fetch_adapter(sys.argv[1])")
    script = script.replace("hub.fetch_weights(sys.argv[1], folder)", "")
    assert fetch("org/open", script=script).split() == wanted
    assert fetch("org/pickled", script=script).split() == wanted[:1]


def test_the_index_can_be_fetched_before_any_weights(fetch):
    script = FETCH.replace("fetch_weights", "fetch_index")
    weights = [name for name in fetch("org/open", script=script).split() if "safetensors" in name]
    assert weights == ["model.safetensors.index.json"]


def test_baton_serve_downloads_no_shard_if_the_index_does_not_fit(hub, tmp_path):
    variables = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
    flags = ["--hf-overrides", '{"num_hidden_layers": 2}']
    with pytest.raises(AssertionError, match=r"lists model\.layers\.2\."):
        Server("org/open", flags, **variables).__enter__()
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_a_gated_model_needs_the_token(fetch):
    assert "is gated; accept its terms" in fetch("org/gated")
    assert "config.json" in fetch("org/gated", HF_TOKEN="hf_token").split()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["org/unknown"], 'no folder or Hugging Face model "org/unknown"'),
        (["a/b/c d"], 'no folder or Hugging Face model "a/b/c d"'),
        (["./nowhere"], "./nowhere is not a folder"),
        (["org/open", "v9"], "has no revision v9"),
        (["org/pickled"], "only safetensors"),
    ],
)
def test_what_cannot_be_fetched_is_explained(fetch, arguments, words):
    assert words in fetch(*arguments)


def test_offline_says_that_it_is(fetch):
    assert "HF_HUB_OFFLINE is set" in fetch("org/open", HF_HUB_OFFLINE="1")


def test_every_file_that_transformers_reads_is_fetched(hub, fetch, sharded, tmp_path):
    names = ["special_tokens_map.json", "added_tokens.json", "chat_template.json"]
    names += ["hf_quant_config.json", "adapter_config.json"]
    names += ["additional_chat_templates/tool_use.jinja"]
    hub.folder = shutil.copytree(sharded, tmp_path / "repository")
    for name in names:
        (hub.folder / name).parent.mkdir(exist_ok=True)
        (hub.folder / name).write_text(name)
    fetch("org/open")
    snapshot = tmp_path / "hub/models--org--open/snapshots" / COMMIT
    assert [(snapshot / name).read_text() for name in names] == names


def test_a_fault_is_not_taken_for_an_absent_file(hub, fetch):
    hub.faults["generation_config.json"] = 503
    assert "has generation_config.json: the hub answered HTTP 503" in fetch(
        "org/open", script=IMPATIENT
    )
    with socket.socket() as deaf:  # bound and not listening, so it refuses connections
        deaf.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        unreachable = fetch("org/open", script=IMPATIENT, HF_ENDPOINT=address)
    assert "has generation_config.json: the hub cannot be reached" in unreachable
    offline = fetch("org/open", HF_HUB_OFFLINE="1")
    assert "has generation_config.json: HF_HUB_OFFLINE is set" in offline


@pytest.mark.parametrize(
    ("model", "first"),
    [("org/mirrored", FETCH), ("org/open", DOWNLOAD)],
    ids=["an earlier start", "hf download"],
)
def test_a_cache_that_knows_what_is_absent_needs_no_hub(fetch, model, first):
    fetch(model, script=first)
    assert "tokenizer_config.json" in fetch(model, HF_HUB_OFFLINE="1").split()


def test_a_mirror_that_has_lost_the_model_records_no_file_as_absent(hub, fetch, sharded):
    hub.faults["generation_config.json"] = 403
    fetch("org/mirrored")  # it leaves config.json in the cache
    hub.faults = {path.name: 404 for path in sharded.iterdir()}
    assert "could not download" in fetch("org/mirrored")
    hub.faults = {}
    assert "generation_config.json" in fetch("org/mirrored").split()
