"""Runs a real Mooncake master on loopback, and a client that holds its memory."""

import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.support.server import eventually


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _listens(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


class Mooncake(ExitStack):
    """`url` is the value for `--kv-store`."""

    def __init__(self):
        super().__init__()
        self._port = _free_port()
        self.url = f"mooncake://127.0.0.1:{self._port}"

    def __enter__(self):
        self.start_master()
        return self

    def start_master(self):
        addresses = "--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1"
        ports = f"--rpc_port={self._port}", f"--metrics_port={_free_port()}"
        self.master = self._start(self._port, "mooncake_master", *addresses, *ports)

    def add_memory(self):
        master, port = f"--master_server_address=127.0.0.1:{self._port}", _free_port()
        flags = "--metadata_server=P2PHANDSHAKE", "--host=127.0.0.1", "--global_segment_size=64MB"
        self._start(port, "mooncake_client", master, f"--port={port}", *flags)

    def _start(self, port, program, *flags):
        command = [Path(sys.executable).with_name(program), *flags]
        process = self.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        self.callback(process.kill)
        eventually(lambda: process.poll() is not None or _listens(port))
        assert process.poll() is None, f"{program} exited with status {process.returncode}"
        return process
