"""A node without a model, for timing the router alone."""

import asyncio
import os
import random
from contextlib import suppress

import uvloop

from baton.core.kv import Fingerprint, KVLayout
from baton.core.messages import Abort, Accepted, Ended, Message, Submit, TokenBatch, TokenOutput
from baton.core.node import (
    BlockCounts,
    FreeCapacity,
    Limits,
    NodeInfo,
    NodeRole,
    NodeState,
    NodeStatus,
)
from baton.core.request import FinishReason, Token
from baton.wire import codec, streams
from baton_cli.bench.specs import FAKE_MODEL_NAME, FakeNodeSpec
from baton_cli.launch.child_process import ParentPipe, run_child

_PLENTY = 1 << 20  # blocks, sequences and tokens, so that the router never sees a limit


class FakeNode:
    """Speaks a node's gRPC protocol, and gives each request a random token at every step."""

    def __init__(self, spec: FakeNodeSpec) -> None:
        self._spec = spec
        self._random = random.Random(0)
        self._running: dict[int, range] = {}  # each attempt's remaining output positions
        self.server, port = streams.listen(
            "127.0.0.1:0", spec.credentials, FAKE_MODEL_NAME, self._serve
        )
        self.address = f"127.0.0.1:{port}"

    async def _serve(self, stream: streams.Stream, outbox: asyncio.Queue[bytes]) -> None:
        def send(messages: list[Message]) -> None:
            outbox.put_nowait(codec.encode([*messages, self._status()]))

        async def keep_stepping() -> None:
            while True:
                await asyncio.sleep(self._spec.step_s)
                send(self._step())

        with suppress(streams.StreamClosedError):
            await stream.receive()  # the router subscribes
            send([self._info()])
            stepping = asyncio.create_task(keep_stepping())
            try:
                while True:
                    send(self._answer(codec.decode(await stream.receive())))
            finally:
                stepping.cancel()

    def _answer(self, messages: list[Message]) -> list[Message]:
        answers: list[Message] = []
        for message in messages:
            match message:
                case Submit(attempt, request):
                    self._running[attempt] = range(request.params.max_tokens)
                    answers.append(Accepted(attempt))
                case Abort(attempt) if self._running.pop(attempt, None):
                    answers.append(Ended(attempt))
        return answers

    def _step(self) -> list[Message]:
        rows = []
        endings: list[Message] = []
        for attempt, positions in list(self._running.items()):
            token_id = self._random.randrange(self._spec.vocab_size)
            if len(positions) > 1:
                self._running[attempt] = positions[1:]
                rows.append((attempt, positions[0], token_id, 0))
            else:
                del self._running[attempt]
                last = TokenOutput(attempt, positions[0], Token(token_id), FinishReason.LENGTH)
                endings += [last, Ended(attempt)]
        return [TokenBatch(*zip(*rows, strict=True)), *endings] if rows else endings

    def _info(self) -> NodeInfo:
        return NodeInfo(
            id=FAKE_MODEL_NAME,
            incarnation=FAKE_MODEL_NAME,
            role=NodeRole.MIXED,
            host="localhost",
            address=self.address,
            front_pid=os.getpid(),
            ranks=(),
            fingerprint=Fingerprint(FAKE_MODEL_NAME, KVLayout(0, 0, 0, 16, "none", 0)),
            limits=Limits(_PLENTY, _PLENTY, _PLENTY, self._spec.vocab_size),
            tokenizer=self._spec.tokenizer_digest,
        )

    def _status(self) -> NodeStatus:
        return NodeStatus(
            state=NodeState.READY,
            running=len(self._running),
            waiting=0,
            blocks=BlockCounts(_PLENTY, _PLENTY, 0, 0, 0),
            free_capacity=FreeCapacity(_PLENTY, _PLENTY),
            computed_tokens=0,
            preemptions=0,
        )


async def serve(parent: ParentPipe, spec: FakeNodeSpec) -> None:
    node = FakeNode(spec)
    await node.server.start()
    parent.send(node.address)
    await node.server.wait_for_termination()


def main(parent: ParentPipe) -> None:
    spec = parent.receive(FakeNodeSpec)
    parent.exit_with_parent()
    uvloop.run(serve(parent, spec))


if __name__ == "__main__":
    run_child(main)
