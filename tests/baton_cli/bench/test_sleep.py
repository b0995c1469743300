"""The figures of `baton bench sleep`, and how its trainer finds an update in a stream."""

import asyncio
from types import SimpleNamespace

import pytest

from baton.core.errors import BatonError
from baton.core.units import GIB
from baton_cli.bench.sleep import SleepRound, summarize
from tests.support.scripted_server import chunk, scripted_server


def figures(*rounds):
    """Returns the shares for --json, and each row's median and worst."""
    report = summarize([SleepRound(a * GIB, b * GIB, s, 1, 1) for a, b, s in rounds], "")
    rows = zip(*(column.cells for column in report.display[0].columns), strict=True)
    shares = [each["returned_share"] for each in report.data["rounds"]]
    return shares, {label: values for label, *values in rows}


def test_the_worst_round_returned_the_least_or_took_the_longest():
    shares, rows = figures((8, 2, 3), (8, 4, 1), (8, 1, 9))
    assert shares == [0.75, 0.5, 0.875]
    assert rows["Share returned"] == ["75.0%", "50.0%"]
    assert rows["Sleep, level 1"] == ["3.00 s", "9.00 s"]


def test_if_other_programs_freed_memory_only_the_times_are_reported():
    shares, rows = figures((8, 2, 3), (-1, -2, 3))
    assert shares == [0.75, None]
    assert "Share returned" not in rows
    assert "Sleep, level 1" in rows


@pytest.mark.model
def test_the_pause_ends_at_the_first_chunk_from_the_new_weights(monkeypatch):
    from baton_cli.bench.entrypoints import trainer

    def pause_s(versions):
        clock = SimpleNamespace(perf_counter=iter([0, 1, 8, 99]).__next__)
        monkeypatch.setattr(trainer, "time", clock)
        with scripted_server() as server:
            server.answers.put([chunk("a") | {"weight_version": each} for each in versions])
            cluster = SimpleNamespace(url=server.url, weight_version="0")
            cluster.update_weights = lambda weights, mode: None
            return asyncio.run(trainer.pause_s(cluster, {}))

    assert pause_s("0011") == 7
    with pytest.raises(BatonError, match="ended before the update"):
        pause_s("000")
