"""`baton chat`, against a real server and a scripted one."""

import json
import os
import pty
import signal
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from typer.testing import CliRunner

from baton_cli.main import app
from tests.support.server import BATON, environment

STOP = {"choices": [{"delta": {}, "finish_reason": "stop"}]}


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def ask(url, *flags, question="Hi"):
    return CliRunner().invoke(app, ["chat", "--url", url, *flags], input=question, color=True)


@pytest.fixture
def scripted():
    """Another maker's server, which sends the events in `answers`. At None it stalls."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.headers["authorization"] != "Bearer bad" else 401)
            self.end_headers()
            self.wfile.write(b'{"data": [{"id": "theirs"}]}')

        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()
            for event in server.answers.pop(0):
                if event is None:
                    self.rfile.read()
                else:
                    self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.bodies = f"127.0.0.1:{server.server_port}", []
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.model
def test_a_piped_question_gets_a_real_answer(tiny_server):
    result = ask(tiny_server.url, question="a" * 4060)  # leaves the model a few tokens
    assert result.exit_code == 0
    assert result.stdout.strip()


@pytest.mark.model
def test_a_real_refusal_is_shown_in_the_servers_words(tiny_server):
    assert "HTTP 400" in str(ask(tiny_server.url, question="a" * 5000).exception)


def test_reasoning_is_dim_and_no_text_is_obeyed(scripted):
    text = "[red]\x1b]0;x\x07\x9b2J\r\n"
    scripted.answers = [[delta(reasoning_content="hm\x1b"), delta(content=text), STOP]]
    result = ask(scripted.url)
    assert result.stdout == "[red]�]0;x��2J\n\n"
    assert result.stderr == "\x1b[2mhm�\x1b[0m\n\n"


@pytest.mark.parametrize(
    ("events", "flags", "words"),
    [
        ([{"error": {"message": "no\x1b[2J"}}], [], "the answer failed: no�[2J"),
        ([delta(content="a")], [], "hung up"),
        ([[]], [], "does not answer as OpenAI's API does"),
        ([], ["--api-key", "bad"], "check --api-key"),
        ([], ["--url", "http://"], "check --url"),
    ],
)
def test_a_failure_says_what_happened(scripted, events, flags, words):
    scripted.answers = [events]
    assert words in str(ask(scripted.url, *flags).exception)


@pytest.mark.model
def test_ctrl_c_ends_the_answer_and_the_chat_goes_on(scripted):
    scripted.answers = [[delta(content="one\n"), None], [delta(content="two"), STOP]]
    keyboard, terminal = pty.openpty()
    command = [*BATON, "chat", "--url", scripted.url, "--system", "Be brief."]
    with subprocess.Popen(
        command, stdin=terminal, stdout=subprocess.PIPE, env=environment(), text=True
    ) as chat:
        os.write(keyboard, b"first\n")
        assert "one" in chat.stdout.readline()
        chat.send_signal(signal.SIGINT)
        os.write(keyboard, b"second\n\x04")
        assert "two" in chat.communicate(timeout=30)[0]
    os.close(keyboard)
    os.close(terminal)
    assert chat.returncode == 0
    said = [message["content"] for message in scripted.bodies[1]["messages"]]
    assert said == ["Be brief.", "first", "one\n", "second"]
