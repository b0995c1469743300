"""The doctor's findings, and how they are shown."""

import asyncio
from dataclasses import dataclass
from enum import StrEnum

from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton.wire.credentials import Credentials
from baton_cli.launch.child_process import query_child


class Severity(StrEnum):
    OK = "ok"
    NOTE = "note"  # Baton runs, and could run better
    PROBLEM = "problem"


@dataclass(frozen=True)
class Finding:
    subject: str
    verdict: Severity
    detail: str
    remedy: str = ""


@dataclass(frozen=True)
class DoctorSpec:
    peer: str | None
    credentials: Credentials
    rdma_devices: str | None


_STYLES = {Severity.OK: "green", Severity.NOTE: "yellow", Severity.PROBLEM: "bold red"}


def report(examination: DoctorSpec) -> bool:
    """True if nothing is a problem."""
    findings = asyncio.run(query_child("baton_cli.doctor.entrypoint", examination, list[Finding]))
    table = Table.grid(padding=(0, 2))
    for finding in findings:
        text = Text(finding.detail)
        if finding.remedy:
            text.append(f"\n→ {finding.remedy}", "italic")
        table.add_row(Text(finding.verdict, _STYLES[finding.verdict]), Text(finding.subject), text)
    Console().print(table)
    return all(finding.verdict is not Severity.PROBLEM for finding in findings)
