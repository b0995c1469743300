"""A cluster as a Python object."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http import HTTPStatus
from typing import TYPE_CHECKING, Literal, Self

from baton.client.http import Caller, ClusterError
from baton.client.launching import serving
from baton.client.samples import Sample

if TYPE_CHECKING:
    from baton.client.tensors import NamedTensors

Mode = Literal["abort", "wait", "keep"]
Conversation = Sequence[Mapping[str, object]]

RETRY_S = 1.0  # what the router's 429 asks for


class Cluster:
    """Any thread may call it. A refusal is a `ClusterError`."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        concurrency: int = 256,
        timeout_s: float = 3600.0,
    ) -> None:
        """A batch keeps at most `concurrency` requests in the cluster at a time."""
        self.url = url
        self._client = Caller(url, api_key or os.environ.get("BATON_API_KEY"), timeout_s)
        self._operator = Caller(url, admin_key or os.environ.get("BATON_ADMIN_KEY"), timeout_s)
        self._concurrency = concurrency

    @classmethod
    @contextmanager
    def launch(cls, model: str | os.PathLike[str], **flags: object) -> Iterator[Self]:
        """Runs `baton serve` with these flags, on a free port, until the block ends."""
        api_key, admin_key = (str(flags.get(name) or "") for name in ("api_key", "admin_key"))
        with serving(os.fspath(model), flags) as url:
            yield cls(url, api_key=api_key, admin_key=admin_key)

    def generate(self, prompts: Iterable[str | Sequence[int]], **fields: object) -> list[Sample]:
        """`n` samples of each prompt, in order. It takes the fields of /v1/completions."""
        if isinstance(prompts, str):
            raise TypeError("generate takes a list of prompts")
        bodies = ({"prompt": prompt, "logprobs": 0} for prompt in prompts)
        return self._sample("/v1/completions", bodies, fields)

    def chat(self, conversations: Iterable[Conversation], **fields: object) -> list[Sample]:
        """As `generate`, with the fields of /v1/chat/completions."""
        bodies = ({"messages": messages, "logprobs": True} for messages in conversations)
        return self._sample("/v1/chat/completions", bodies, fields)

    @property
    def is_paused(self) -> bool:
        return bool(self._operator("/v1/is_paused")["is_paused"])

    @property
    def weight_version(self) -> str:
        return str(self._operator("/v1/is_paused")["weight_version"])

    def pause(self, mode: Mode = "abort") -> None:
        self._operator("/v1/pause", {"mode": mode})

    def resume(self) -> None:
        self._operator("/v1/resume", {})

    def sleep(self, level: Literal[1, 2] = 1) -> None:
        self._operator("/v1/sleep", {"level": level})

    def wake(self, tags: Sequence[Literal["weights", "kv_cache"]] = ()) -> None:
        self._operator("/v1/wakeup", {"tags": tags})

    def abort(self, request_ids: Sequence[str] | None = None) -> None:
        self._operator("/v1/abort_requests", {"request_ids": request_ids})

    def update_weights(
        self,
        weights: "str | os.PathLike[str] | NamedTensors",
        version: str | None = None,
        mode: Mode = "abort",
        *,
        via: Literal["auto", "ipc", "shm", "gloo", "nccl"] = "auto",
        host: str = "127.0.0.1",
        bucket_bytes: int | None = None,
    ) -> None:
        """From a folder that the nodes can read, or from `model.named_parameters()`.

        For a broadcast, `host` is this machine's address as the nodes see it. With DTensors every
        rank of the trainer must call it, and the first one sends.
        """
        terms = {"version": version, "mode": mode, "timeout_s": self._operator.timeout_s}
        if isinstance(weights, str | os.PathLike):
            self._operator("/v1/update_weights", {"path": os.path.abspath(weights), **terms})
            return
        from baton.client.tensors import send

        send(self._operator, weights, terms, via, host, bucket_bytes)

    def _sample(
        self, path: str, bodies: Iterable[Mapping[str, object]], fields: Mapping[str, object]
    ) -> list[Sample]:
        def sample(body: Mapping[str, object]) -> list[Sample]:
            deadline_s = time.monotonic() + self._client.timeout_s
            while True:
                try:
                    reply = self._client(path, {**body, **fields, "return_token_ids": True})
                    return [Sample.of(reply, choice) for choice in reply["choices"]]
                except ClusterError as error:
                    is_full = error.status == HTTPStatus.TOO_MANY_REQUESTS
                    if not is_full or time.monotonic() > deadline_s:
                        raise
                time.sleep(RETRY_S)

        threads = ThreadPoolExecutor(self._concurrency)
        try:
            return [each for samples in threads.map(sample, bodies) for each in samples]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
