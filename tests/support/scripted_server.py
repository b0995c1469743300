"""An HTTP server that streams the completions that a test gives it."""

import json
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue
from threading import Thread


def chunk(text, finish_reason=None):
    return {"choices": [{"text": text, "finish_reason": finish_reason}]}


def usage(tokens):
    return {"choices": [], "usage": {"completion_tokens": tokens}}


@contextmanager
def scripted_server():
    """Answers each POST with the next events in `answers`, and waits if there are none.

    Each request's path and body go to `requests`.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.requests.put((self.path, body))
            events = server.answers.get()
            with suppress(ConnectionError):
                self.send_response(200)
                self.end_headers()
                self.wfile.write("".join(f"data: {json.dumps(e)}\n\n" for e in events).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers, server.requests = SimpleQueue(), SimpleQueue()
        server.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.answers.put([])
            server.shutdown()
