"""Runs a real `baton serve` for a test, and calls it over plain HTTP."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import psutil

BATON = (sys.executable, "-P", "-m", "baton_cli")


def environment(**more):
    """Returns this process's variables, without those that would change what Baton does."""
    unwanted = ("BATON_", "TRITON_INTERPRET")
    return {k: v for k, v in os.environ.items() if not k.startswith(unwanted)} | more


def eventually(check, timeout_s=60):
    """Polls for a condition that HTTP offers no way to wait on. Returns `check`'s true result."""
    deadline = time.monotonic() + timeout_s
    while not (found := check()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return found


class Server:
    """A `baton` process that serves, in float32 on the CPU unless the flags say otherwise.

    Enter it, or call `wait`, before sending it requests.
    """

    def __init__(
        self, model, flags="", *, verb="serve", command=BATON, cwd=None, admin_key=None, **variables
    ):
        self._scratch = tempfile.TemporaryDirectory()
        self.tmp = Path(self._scratch.name, "tmp")
        self.tmp.mkdir()
        self._log = Path(self._scratch.name, "log")
        self._operator = {"authorization": f"Bearer {admin_key}"} if admin_key else {}
        flags = flags.split() if isinstance(flags, str) else flags
        variables = {
            "BATON_DEVICE": "cpu",
            "BATON_DTYPE": "float32",
            "BATON_PORT": "0",
            "BATON_SHUTDOWN_TIMEOUT": "30",
            "TMPDIR": str(self.tmp),
            **variables,
        }
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, verb, str(model), *flags],
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment(**variables),
                cwd=cwd,
                text=True,
                start_new_session=True,
            )

    def __enter__(self):
        try:
            return self.wait()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate(timeout=60)
        print(self.log)
        self._scratch.cleanup()

    def wait(self):
        for line in self.process.stdout:
            if found := re.search(r" at (http\S+)", line):
                self.url, self.banner = found[1], line
                return self
        raise AssertionError(f"the server did not start:\n{self.log}")

    @property
    def log(self):
        return self._log.read_text()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def send(self, path, body=None, headers=None):
        """Starts a request, and returns its connection."""
        connection = HTTPConnection(urlsplit(self.url).netloc, timeout=300)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def call(self, path, body=None, headers=None):
        connection = self.send(path, body, headers)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        return response.status, json.loads(text) if text.startswith("{") else text

    def get(self, path):
        status, answer = self.call(path, headers=self._operator)
        assert status == 200, answer
        return answer

    def complete(self, prompt, **options):
        defaults = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        status, answer = self.call("/v1/completions", {"prompt": prompt, **defaults, **options})
        assert status == 200, answer
        return answer

    def complete_all(self, prompts, **options):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.complete(prompt, **options), prompts))

    def attempts(self, answer):
        return self.get(f"/requests/{answer['id']}")["attempts"]

    def nodes(self):
        return {node["id"]: node for node in self.get("/cluster")["nodes"]}

    def wait_until_idle(self):
        def is_idle(node):
            return not (node["blocks"]["held"] or node["blocks"]["quarantined"] or node["waiting"])

        eventually(lambda: all(map(is_idle, self.nodes().values())))


def tokens(answer):
    return answer["choices"][0]["token_ids"]
