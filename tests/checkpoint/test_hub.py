"""Downloads, against a small stand-in for the hub."""

import hashlib
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from tests.support.checkpoints import write_random
from tests.support.server import environment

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


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _, model, _, revision, name = self.path.split("/")
        path = self.server.folder / name
        has_token = self.headers["authorization"] == "Bearer hf_token"
        if model == "gated" and not has_token:
            return self.refuse(401, "GatedRepo")
        if model == "unknown":
            return self.refuse(404, "RepoNotFound")
        if revision not in ("main", COMMIT):
            return self.refuse(404, "RevisionNotFound")
        if not path.exists() or (model == "pickled" and "safetensors" in name):
            return self.refuse(404, "EntryNotFound")
        data = path.read_bytes()
        self.answer(200, len(data), ETag=hashlib.sha1(data).hexdigest())
        return data

    def do_GET(self):
        if "/resolve/" not in self.path:
            self.answer(404, 0)
        elif data := self.do_HEAD():
            self.server.downloads.append(self.path.rpartition("/")[2])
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
        server.folder, server.downloads = sharded, []
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    def run(model, revision="main", **variables):
        clean = {name: value for name, value in environment().items() if not name.startswith("HF_")}
        ours = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        command = [sys.executable, "-c", FETCH, model, revision]
        return subprocess.check_output(command, env=clean | ours | variables, text=True)

    return run


def test_a_model_is_downloaded_once_without_pickles_and_then_works_offline(hub, fetch, sharded):
    wanted = sorted(path.name for path in sharded.iterdir() if path.suffix != ".bin")
    assert fetch("org/open").split() == wanted
    assert fetch("org/open").split() == wanted
    assert fetch("org/open", HF_HUB_OFFLINE="1").split() == wanted
    assert sorted(hub.downloads) == wanted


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
