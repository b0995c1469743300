"""Requests that stay in flight while a test changes the cluster under them."""

import json

from tests.support.reference import random_prompts

GREEDY = {"temperature": 0, "ignore_eos": True}
MAX_LEN = 16_384
LONG = 16_000  # tokens, and so steps, which far outlast a test's few HTTP calls
[PROMPT] = random_prompts([70])


class Stream:
    """A streaming completion that a test reads a few chunks at a time."""

    def __init__(self, server, prompt=PROMPT, **options):
        body = {"prompt": prompt, "max_tokens": LONG, "stream": True, "return_token_ids": True}
        self._connection = server.send("/v1/completions", body | GREEDY | options)
        self._response = None
        self.chunks = []

    def until(self, is_enough):
        """Reads until `is_enough` accepts a chunk, or to the end."""
        self._response = self._response or self._connection.getresponse()
        assert self._response.status == 200, self._response.read()
        for line in self._response:
            if line.startswith(b"data: {"):
                self.chunks.append(json.loads(line.removeprefix(b"data: ")))
                if is_enough(self.chunks[-1]):
                    return self
        self._connection.close()
        return self

    def begin(self):
        return self.until(lambda chunk: True)

    def end(self):
        return self.until(lambda chunk: False)

    @property
    def last(self):
        return self.chunks[-1]["choices"][0]

    @property
    def tokens(self):
        return [token for chunk in self.chunks for token in chunk["choices"][0]["token_ids"]]


def assert_serves(cluster, reference, version):
    """Checks that the cluster answers as `reference` does, and reports this weight version."""
    [sample] = cluster.generate([PROMPT], max_tokens=8, **GREEDY)
    assert (sample.weight_version, sample.weight_versions) == (version, [(0, version)])
    reference.assert_greedy(PROMPT, sample.token_ids)
    return sample
