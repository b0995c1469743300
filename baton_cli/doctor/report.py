"""The doctor's findings, and how they are shown."""

import asyncio
from dataclasses import dataclass
from enum import StrEnum

from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton.wire.credentials import Credentials
from baton_cli.children.pipes import ask


class Verdict(StrEnum):
    OK = "ok"
    NOTE = "note"  # Baton runs, and could run better
    PROBLEM = "problem"


@dataclass(frozen=True)
class Finding:
    subject: str
    verdict: Verdict
    detail: str
    remedy: str = ""


@dataclass(frozen=True)
class Examination:
    peer: str | None
    credentials: Credentials
    rdma_devices: str | None


_STYLES = {Verdict.OK: "green", Verdict.NOTE: "yellow", Verdict.PROBLEM: "bold red"}


def report(examination: Examination) -> bool:
    """True if nothing is a problem."""
    findings = asyncio.run(ask("doctor", examination, list[Finding]))
    table = Table.grid(padding=(0, 2))
    for finding in findings:
        text = Text(finding.detail)
        if finding.remedy:
            text.append(f"\n→ {finding.remedy}", "italic")
        table.add_row(Text(finding.verdict, _STYLES[finding.verdict]), Text(finding.subject), text)
    Console().print(table)
    return all(finding.verdict is not Verdict.PROBLEM for finding in findings)
