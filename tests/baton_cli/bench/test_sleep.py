from rich.console import Console

from baton.core.units import GIB
from baton_cli.bench.sleep import table_of
from baton_cli.bench.specs import SleepRound


def shown(*memories):
    rounds = [SleepRound(awake * GIB, asleep * GIB, 1.5, 0.5, 0.25) for awake, asleep in memories]
    console = Console(width=120)
    with console.capture() as captured:
        console.print(table_of(rounds, "a cluster"))
    return captured.get()


def test_the_share_returned_is_of_the_memory_awake():
    assert "75.0%" in shown((8, 2))


def test_memory_that_other_programs_hid_is_unknown_and_the_times_remain():
    text = shown((8, 2), (-1, -2))
    assert "unknown" in text
    assert "%" not in text
    assert "GiB" not in text
    assert "1.50 s" in text
