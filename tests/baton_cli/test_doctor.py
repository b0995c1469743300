"""The findings of `baton doctor`, for limits that the test supplies."""

import resource

import pytest

from baton_cli.doctor import host
from baton_cli.doctor.report import Severity


@pytest.mark.parametrize(
    ("finding", "severity", "remedy"),
    [
        (host.locked_memory(64 << 10, has_rdma=True), Severity.PROBLEM, "ulimit -l"),
        (host.locked_memory(64 << 10, has_rdma=False), Severity.OK, ""),
        (host.locked_memory(resource.RLIM_INFINITY, has_rdma=True), Severity.OK, ""),
        (host.shared_memory(64 << 20), Severity.NOTE, "--shm-size"),
        (host.peer_access([(0, 1)]), Severity.NOTE, "nvidia-smi topo"),
    ],
)
def test_the_doctor_has_a_remedy_for_every_finding_but_ok(finding, severity, remedy):
    assert (finding.severity, bool(finding.remedy)) == (severity, bool(remedy))
    assert remedy in finding.remedy
