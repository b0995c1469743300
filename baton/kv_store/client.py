"""A rank's side of its store process. It keeps one running, and knows whether the store works."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from math import inf
from typing import NoReturn

from msgspec import msgpack

from baton.core.kv_store import StoreCommand, StoreOp, StoreReply
from baton.kv_store.protocol import LENGTH, StoreConfig, frame

log = logging.getLogger(__name__)

# A call that takes longer marks the store as down. Requests wait only for the first two.
TIMEOUTS_S = {
    StoreOp.FIND: 1.0,
    StoreOp.READ: 15.0,  # of one staging buffer, which shares a slow disk with all the others
    StoreOp.PING: 10.0,
    StoreOp.TOUCH: 30.0,
    StoreOp.WRITE: 120.0,  # which may have to list a large folder, as a clear does
    StoreOp.REMOVE: 120.0,
    StoreOp.CLEAR: 120.0,
}
_RETRY_S = 1.0
_WARNING_INTERVAL_S = 60.0  # between two about failed writes
_STARTING = "it is starting"
_EXITED = "its process has exited"
_REPLY_DECODER = msgpack.Decoder(StoreReply)


class StoreClient:
    """Sends commands to the store process. It belongs to one event loop.

    After a failure the store is *down*, and calls fail at once. It is up again when the process has
    answered every call and a ping has succeeded. A failed write leaves it up, since a full disk can
    still be read.
    """

    def __init__(self, config: StoreConfig, staging: int, on_down: Callable[[str], None]) -> None:
        """`staging` is the descriptor of the shared memory."""
        self.problem: str | None = _STARTING  # why the store is down
        self.has_started = asyncio.Event()  # the first ping has succeeded or failed
        self._config, self._staging, self._on_down = config, staging, on_down
        self._went_down = asyncio.Event()
        self._numbers = count()
        self._calls: dict[int, asyncio.Future[StoreReply]] = {}
        self._last_warning_s = -inf

    async def run(self) -> NoReturn:
        while True:
            try:
                await self._run_process()
            except OSError as error:
                self._mark_down(f"its process cannot start: {error}")
            for number in list(self._calls):
                self._calls.pop(number).set_result(StoreReply(number, error=_EXITED))
            await asyncio.sleep(_RETRY_S)

    async def call(self, command: StoreCommand) -> StoreReply:
        """Returns only when the process can no longer touch the command's slots, so maybe never.

        `on_down` is called if that takes too long.
        """
        if self.problem:
            return StoreReply(command.number, error=self.problem)
        reply = await self._call(command)
        if command.op is StoreOp.WRITE and not self.problem:
            self._log_write_error(reply.error)
        elif reply.error:
            self._mark_down(reply.error)
        return reply

    async def _call(self, command: StoreCommand) -> StoreReply:
        loop, number = asyncio.get_running_loop(), next(self._numbers)
        self._calls[number] = reply = asyncio.Future[StoreReply]()
        self._writer.write(frame(replace(command, number=number)))
        timeout_s = TIMEOUTS_S[command.op]
        problem = f"a {command.op} has had no answer for {timeout_s:g} s"
        timer = loop.call_later(timeout_s, self._mark_down, problem)
        try:
            return await asyncio.shield(reply)
        finally:
            timer.cancel()

    async def _run_process(self) -> None:
        """Starts a process, and returns when it has exited."""
        connection, process = _start_process(self._staging)
        reader, self._writer = await asyncio.open_connection(sock=connection)
        self._writer.write(frame(self._config))
        recovery = asyncio.create_task(self._recover())
        try:
            while True:
                [size_bytes] = LENGTH.unpack(await reader.readexactly(LENGTH.size))
                reply = _REPLY_DECODER.decode(await reader.readexactly(size_bytes))
                self._calls.pop(reply.number).set_result(reply)
        except (asyncio.IncompleteReadError, ConnectionError):
            self._mark_down(_EXITED)
        finally:
            recovery.cancel()
            self._writer.close()
            process.kill()
        await asyncio.to_thread(process.wait)

    async def _recover(self) -> NoReturn:
        while True:
            if self._calls:
                await asyncio.wait(self._calls.values())
            if error := (await self._call(StoreCommand(0, StoreOp.PING))).error:
                self._mark_down(error)
            else:
                if self.problem != _STARTING:
                    log.info("the KV store at %s works again", self._config.location)
                self.problem = None
                self.has_started.set()
                self._went_down.clear()
                await self._went_down.wait()
            await asyncio.sleep(_RETRY_S)

    def _mark_down(self, problem: str) -> None:
        if self.problem in (None, _STARTING):
            location = self._config.location
            log.warning("going on without the KV store at %s: %s", location, problem)
        self.problem = problem
        self.has_started.set()
        self._went_down.set()
        self._on_down(problem)

    def _log_write_error(self, error: str | None) -> None:
        if error and time.monotonic() - self._last_warning_s >= _WARNING_INTERVAL_S:
            self._last_warning_s = time.monotonic()
            log.warning("cannot write to the KV store at %s: %s", self._config.location, error)


def _start_process(staging: int) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    ours, theirs = socket.socketpair()
    with theirs:
        descriptors = theirs.fileno(), staging
        command = [sys.executable, "-P", "-m", "baton.kv_store", *map(str, descriptors)]
        variables = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        return ours, subprocess.Popen(
            command, stdin=subprocess.DEVNULL, env=variables, pass_fds=descriptors
        )
