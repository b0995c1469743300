"""The part of `baton doctor` that needs torch."""

import asyncio
import logging

import torch

from baton.core.settings import Device
from baton_cli.children.pipes import Parent, run_child
from baton_cli.doctor import host, peer
from baton_cli.doctor.report import Examination
from transfer.transport import Site


def main(parent: Parent) -> None:
    asked = parent.read(Examination)
    parent.watch()
    logging.getLogger("transfer").setLevel(logging.ERROR)  # the findings say the same
    device = Device.CUDA if torch.cuda.is_available() else Device.CPU
    site = Site(device, asked.credentials.token, rdma_devices=asked.rdma_devices)
    findings = list(host.examine(site))
    if asked.peer:
        findings += asyncio.run(peer.examine(asked.peer, asked.credentials, site))
    parent.report(findings)


if __name__ == "__main__":
    run_child(main)
