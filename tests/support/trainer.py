"""A trainer's process: `URL FOLDER VIA VERSION [BUCKETS]` sends a checkpoint from its memory.

With BUCKETS, it stops after that many. It then prints the call for the next bucket as JSON, so
that a test can make the nodes wait for a bucket that never comes.
"""

import json
import sys
from itertools import count
from pathlib import Path
from threading import Event

from safetensors.torch import load_file

from baton.client import Cluster
from baton.client.http import JsonClient
from baton.distributed.weight_transports import BroadcastWeightTransport


def stop_after(buckets):
    call, transfer = JsonClient.__call__, BroadcastWeightTransport.transfer
    calls, broadcasts = count(), count()

    def call_or_print(self, path, body=None):
        if path.endswith("/bucket") and next(calls) == buckets:
            print(json.dumps([path, body]), flush=True)
            Event().wait()
        return call(self, path, body)

    def transfer_or_wait(self, size_bytes):
        if next(broadcasts) == buckets:
            Event().wait()
        transfer(self, size_bytes)

    JsonClient.__call__, BroadcastWeightTransport.transfer = call_or_print, transfer_or_wait


if __name__ == "__main__":
    url, folder, via, version, *buckets = sys.argv[1:]
    if buckets:
        stop_after(int(*buckets))
    weights = load_file(Path(folder, "model.safetensors"))
    Cluster(url).update_weights(weights, version, via=via, bucket_bytes=50_000)
