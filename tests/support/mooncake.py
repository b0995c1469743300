"""Runs a real Mooncake master on loopback, and a client that holds its memory.

`mooncake_client` listens on every interface. So with root, the test's thread and all that it starts
move to a network namespace of their own. Without, a client of Baton's holds the memory.
"""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.server import eventually

_CLONE_NEWNET = 0x40000000
_LENDER = """
import signal, sys
from baton.kv_store.mooncake import MooncakeBackend
(lender := MooncakeBackend(sys.argv[1], "", 64 << 20, "127.0.0.1")).connect()
open(int(sys.argv[2])).close()
signal.pause()
"""


@contextmanager
def _own_network():
    """Gives whether this thread has moved to a new network namespace, which has only loopback."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as original:
        if not shutil.which("ip") or libc.unshare(_CLONE_NEWNET):
            yield False
            return
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield True
        finally:
            assert not libc.setns(original.fileno(), _CLONE_NEWNET)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _listens(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


class Mooncake(ExitStack):
    """`url` is the value for `--kv-store`."""

    def __enter__(self):
        self.is_isolated = self.enter_context(_own_network())
        self._port = _free_port()
        self.url = f"mooncake://127.0.0.1:{self._port}"
        self.start_master()
        return self

    def start_master(self):
        addresses = "--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1"
        ports = f"--rpc_port={self._port}", f"--metrics_port={_free_port()}"
        self.master = self._start(self._port, "mooncake_master", *addresses, *ports)

    def add_memory(self):
        if not self.is_isolated:
            return self._start_lender()
        master, port = f"--master_server_address=127.0.0.1:{self._port}", _free_port()
        flags = "--metadata_server=P2PHANDSHAKE", "--host=127.0.0.1", "--global_segment_size=64MB"
        return self._start(port, "mooncake_client", master, f"--port={port}", *flags)

    def _start_lender(self):
        joined, theirs = os.pipe()
        command = [sys.executable, "-c", _LENDER, f"127.0.0.1:{self._port}", str(theirs)]
        process = self.enter_context(subprocess.Popen(command, pass_fds=[theirs]))
        self.callback(process.kill)
        os.close(theirs)
        with open(joined) as pipe:
            pipe.read()
        return process

    def _start(self, port, program, *flags):
        command = [Path(sys.executable).with_name(program), *flags]
        process = self.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        self.callback(process.kill)
        eventually(lambda: process.poll() is not None or _listens(port))
        assert process.poll() is None, f"{program} exited with status {process.returncode}"
        return process
