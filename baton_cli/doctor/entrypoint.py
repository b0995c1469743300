"""The part of `baton doctor` that needs torch."""

import asyncio
import logging

import torch

from baton.core.settings import Device
from baton_cli.doctor import host, peer
from baton_cli.doctor.report import DoctorSpec
from baton_cli.launch.child_process import ParentPipe, run_child
from transfer.transport import TransportConfig


def main(parent: ParentPipe) -> None:
    asked = parent.receive(DoctorSpec)
    parent.exit_with_parent()
    logging.getLogger("transfer").setLevel(logging.ERROR)  # the findings say the same
    device = Device.CUDA if torch.cuda.is_available() else Device.CPU
    site = TransportConfig(device, asked.credentials.token, rdma_devices=asked.rdma_devices)
    findings = list(host.examine(site))
    if asked.peer:
        findings += asyncio.run(peer.examine(asked.peer, asked.credentials, site))
    parent.send(findings)


if __name__ == "__main__":
    run_child(main)
